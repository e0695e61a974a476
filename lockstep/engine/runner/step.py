"""The function that gets compiled."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from lockstep.kernels.ops.sample import Draw, sample
from lockstep.models.adapters.bank import AdapterBank
from lockstep.models.decoder import Decoder
from lockstep.models.inputs import StepInputs
from lockstep.models.sharding.sampling import sample_shards
from lockstep.models.state import CacheTensors

# It takes the fields of `StepInputs`. It returns those of a `Draw` and the logits, and then the hidden states.
StepFunction = Callable[..., Sequence[Tensor]]
PLAIN_OUTPUTS = len(Draw._fields) + 1


class Step(nn.Module):
    """The forward pass and the fused sampler, in one graph. The logits are those that this rank holds."""

    def __init__(self, model: Decoder, cache: CacheTensors, bank: AdapterBank | None = None) -> None:
        super().__init__()
        self.model, self.cache, self.bank, self.backend = model, cache, bank, model.storage.backend
        self._first_token = model.vocabulary.start if model.shard.ranks > 1 else None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = StepInputs(*tensors)
        adapters = None if self.bank is None else self.bank.adapters(inputs.adapters, inputs.adapted)
        logits, hidden = self.model(inputs, self.cache.groups(), None, adapters)
        if self._first_token is None:
            draw = sample(logits, inputs.settings, inputs.counters, backend=self.backend)
        else:
            draw = sample_shards(logits, inputs.settings, inputs.counters, self._first_token, self.backend)
        return *draw, logits, *hidden
