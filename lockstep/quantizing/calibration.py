"""Rounds each matrix with error feedback, at the moment when a pass over some text has reached it.

Its inputs then come from the matrices before it, which are rounded already. So one pass is enough.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import OWN_SCHEMES, Quantized
from lockstep.kernels.ops.experts import activate, route
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.config import StoredTensor
from lockstep.models.layers.basic import Linear, Normalization
from lockstep.models.layers.feed_forwards import Mixture
from lockstep.models.transfers import Transfer
from lockstep.quantizing.feedback import Feedback
from lockstep.quantizing.sweep import Sweep

Rounded = dict[tuple[StoredTensor, int], Quantized]  # The key is a stored tensor, and the number of one of its parts.
_Source = tuple[Transfer, int]

# An expert that has fewer tokens for each of its inputs borrows those that came nearest to choosing it.
_TOKENS_PER_INPUT = 2


@torch.inference_mode(False)
def calibrate_parts(checkpoint: Checkpoint, weights: str, tokens: Tensor) -> Rounded:
    """Round the parts that multiply `tokens` `[sequences, length]`. Tables that are only looked up are left out."""
    sweep = Sweep(checkpoint, weights)
    calibration, model = _Calibration(sweep), sweep.model
    for module in model.modules():
        if isinstance(module, Linear):
            module.register_forward_pre_hook(calibration.before_product)
        elif isinstance(module, Mixture):
            module.register_forward_pre_hook(calibration.before_mixture)
    calibration.before_product(model.head, (sweep.run(tokens, "Calibrating"), model.norm))
    return calibration.rounded


class _Calibration:
    def __init__(self, sweep: Sweep) -> None:
        self.rounded: Rounded = {}
        self._backend = sweep.model.storage.backend
        self._sources = defaultdict[nn.Module, list[_Source]](list)
        for transfer in sweep.transfers:
            for number, part in enumerate(transfer.parts):
                if isinstance(part.target, Matrix) and transfer.format in OWN_SCHEMES:
                    self._sources[part.target].append((transfer, number))

    def before_product(self, linear: nn.Module, arguments: tuple) -> None:
        x, norm = arguments[0], arguments[1] if len(arguments) > 1 else None
        if sources := self._sources[linear.get_submodule("matrix")]:
            self._round(sources, norm(x) if norm else x)

    def before_mixture(self, mixture: Mixture, arguments: tuple[Tensor, Normalization | None]) -> None:
        x, norm = arguments[:2]
        config = mixture.config
        logits = mixture.router(x, mixture.router_norm or norm)[:, : config.experts]
        is_chosen, _ = route(logits, mixture.routing())
        _, scores = route(logits, mixture.routing()._replace(chosen=config.experts, normalized=False, scales=None))
        x = norm(x) if norm else x
        least = _TOKENS_PER_INPUT * max(x.shape[1], config.hidden_dim)
        for expert in range(config.experts):
            count = max(least, int(is_chosen[:, expert].sum()))
            own = (scores[:, expert] + is_chosen[:, expert]).argsort(descending=True, stable=True)[:count]
            # An expert's error reaches the output in proportion to its score.
            inputs, shares = x[own], scores[own, expert, None]
            rows, sources = self._of_expert(mixture.up, expert, config.experts)
            products = inputs.new_empty(len(own), 2 * config.hidden_dim)
            for transfer, number in sources:
                start = transfer.parts[number].rows.start - rows.start
                products[:, start::2] = inputs @ transfer.read_floats(number).float().T
            if mixture.up.bias is not None:
                products += mixture.up.bias[rows.start : rows.start + products.shape[1]]
            self._round(sources, inputs * shares)
            hidden = activate(products, config.activation, config.clamp)
            self._round(self._of_expert(mixture.down, expert, config.experts)[1], hidden * shares)

    def _of_expert(self, stack: Linear, expert: int, experts: int) -> tuple[range, list[_Source]]:
        """An expert's rows in a stack, and the parts that fill them."""
        stride = stack.matrix.rows // experts
        rows = range(expert * stride, (expert + 1) * stride)
        return rows, [
            (each, number) for each, number in self._sources[stack.matrix] if each.parts[number].rows[0] in rows
        ]

    def _round(self, sources: Sequence[_Source], x: Tensor) -> None:
        """Round some parts of one matrix, and put them into it."""
        if not x.sum().isfinite():
            name = sources[0][0].name
            raise ValueError(f"the inputs of tensor {name} hold NaN or infinity, so it cannot be calibrated")
        feedback = Feedback(x, self._backend)
        for transfer, number in sources:
            part = transfer.parts[number]
            rounded = feedback.quantize(transfer.read_floats(number), transfer.format, transfer.name)
            assert isinstance(part.target, Matrix)
            part.target.write(part.rows, rounded)
            self.rounded[transfer.stored, number] = rounded
