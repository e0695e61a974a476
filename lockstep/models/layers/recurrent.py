"""The mixers whose state has one size, however long the sequence is."""

from torch import Tensor, nn

from lockstep.kernels.ops.convolution import convolution
from lockstep.kernels.ops.delta_rule import DeltaHeads, delta_rule, snapshot_size
from lockstep.models.config import ConvolutionConfig, DeltaNetConfig
from lockstep.models.layers.basic import Normalization, floats
from lockstep.models.layers.builder import Builder, Context
from lockstep.models.sharding.shard import Axis, SplitError
from lockstep.models.state import RecurrentState


class ShortConvolution(nn.Module):
    """LFM2's mixer: a convolution over the last few tokens, between two gates. The ranks share out its channels."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, config: ConvolutionConfig, build: Builder) -> None:
        super().__init__()
        shard, dim = build.shard, build.config.dim
        if shard.ranks > 1 and dim % (shard.ranks * build.column_unit("convolution_output")):
            raise SplitError(f"a convolution of {dim} channels")
        channels, self.backend = shard.split(dim), build.storage.backend
        names = "gate_before", "gate_after", "convolution_input"
        self.input = build.project_in(dict.fromkeys(names, channels), bias=config.bias)
        self.register_buffer("weight", floats(len(channels.own), 1, config.taps))
        self.register_buffer("bias", floats(len(channels.own)) if config.bias else None)
        build.weight("convolution.weight", self, "weight", channels, Axis.whole(1), Axis.whole(config.taps))
        if config.bias:
            build.weight("convolution.bias", self, "bias", channels)
        self.output = build.project_out("convolution_output", channels, bias=config.bias)
        self.group, self.layer = build.state(RecurrentState((config.taps - 1, len(channels.own))))

    def forward(self, x: Tensor, norm: Normalization | None, residual: Tensor | None, context: Context) -> Tensor:
        (state,), handovers = context.cache[self.group], context.inputs.handovers
        projected = self.input(x, norm, adapters=context.adapters)
        y = convolution(projected, self.weight, self.bias, state, self.layer, handovers, backend=self.backend)
        return self.output(y, residual=residual, adapters=context.adapters)


class DeltaNet(nn.Module):
    """A gated delta network, behind a short convolution. The ranks share out its heads."""

    weight: Tensor
    log_rates: Tensor
    step_bias: Tensor

    def __init__(self, config: DeltaNetConfig, build: Builder) -> None:
        super().__init__()
        shard, width, unit = build.shard, config.value_heads * config.value_dim, build.column_unit("delta_output")
        if shard.ranks > 1 and (config.key_heads % shard.ranks or width % (shard.ranks * unit)):
            raise SplitError(f"a recurrent layer of {config.key_heads} key heads and {width} channels")
        keys, values, heads = map(shard.split, (config.key_heads * config.key_dim, width, config.value_heads))
        self.config, self.backend, self.key_heads = config, build.storage.backend, config.key_heads // shard.ranks
        convolved = {"delta_query": keys, "delta_key": keys, "delta_value": values}
        self.input = build.project_in(convolved | {"delta_gate": values, "delta_strength": heads, "delta_step": heads})
        self.register_buffer("weight", floats(sum(len(axis.own) for axis in convolved.values()), 1, config.taps))
        rows, taps = range(0), (Axis.whole(1), Axis.whole(config.taps))
        for name, axis in convolved.items():
            rows = range(rows.stop, rows.stop + len(axis.own))
            build.weight(f"{name}_taps.weight", self, "weight", axis, *taps, rows=rows)
        build.vector(self, "log_rates", heads)
        build.vector(self, "step_bias", heads)
        self.norm = build.norm("delta_gain", config.value_dim)
        self.output = build.project_out("delta_output", values)
        self.group, self.layer = build.state(RecurrentState((snapshot_size(self._heads()),)))

    def forward(self, x: Tensor, norm: Normalization | None, residual: Tensor | None, context: Context) -> Tensor:
        (state,), handovers = context.cache[self.group], context.inputs.handovers
        projected = self.input(x, norm, adapters=context.adapters)
        y = delta_rule(projected, self._heads(), state, self.layer, handovers, backend=self.backend)
        return self.output(y, residual=residual, adapters=context.adapters)

    def _heads(self) -> DeltaHeads:
        weights = self.weight, self.log_rates, self.step_bias, self.norm.weight
        return DeltaHeads(*weights, self.norm.eps, self.key_heads, self.config.key_dim)
