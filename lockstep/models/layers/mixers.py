"""The layers that carry information from token to token. Each remembers the past in the state that it declares."""

from torch import Tensor, nn

from lockstep.kernels.ops.attention import END, TABLE, Heads, attention, probabilities, read_pages, split_heads
from lockstep.kernels.ops.convolution import convolution
from lockstep.models.config import AttentionConfig, ConvolutionConfig
from lockstep.models.layers.basic import Normalization, floats
from lockstep.models.layers.builder import Builder, Context
from lockstep.models.sharding.shard import Axis, SplitError
from lockstep.models.state import PagedState, RecurrentState


class Attention(nn.Module):
    """Grouped-query attention. The ranks share out its heads."""

    def __init__(self, config: AttentionConfig, build: Builder) -> None:
        super().__init__()
        shard, size, unit = build.shard, config.head_dim, build.column_unit("attention_output")
        if shard.ranks > 1 and (config.kv_heads % shard.ranks or config.heads * size % (shard.ranks * unit)):
            grouped = f" in groups of {unit} quantised columns" if unit > 1 else ""
            raise SplitError(f"{config.heads} heads and {config.kv_heads} key-value heads{grouped}")
        queries, keys = shard.split(config.heads * size), shard.split(config.kv_heads * size)
        self.config, self.backend, self.eps = config, build.storage.backend, build.config.norm_eps
        self.queries = config.heads // shard.ranks
        self.qkv = build.project_in({"query": queries, "key": keys, "value": keys}, bias=config.qkv_bias)
        self.query_norm = build.norm("query_norm", size) if config.qk_norm else None
        self.key_norm = build.norm("key_norm", size) if config.qk_norm else None
        self.output = build.project_out("attention_output", queries, bias=config.output_bias)
        self.group, self.layer = build.state(PagedState(config.kv_heads // shard.ranks, size, config.window))
        self.rotation = None if config.rope is None else build.rotation(config.rope)

    def forward(self, x: Tensor, norm: Normalization, residual: Tensor | None, context: Context) -> Tensor:
        keys, values, tables = context.cache[self.group]
        attended = attention(
            self.qkv(x, norm), keys, values, tables, self.layer, context.inputs.places, self._heads(),
            self._rotation(context), context.mask, backend=self.backend,
        )  # fmt: skip
        return self.output(attended, residual=residual)

    def weights(self, x: Tensor, norm: Normalization, context: Context) -> Tensor:
        """One cached token's attention weights, `[heads, keys]`. The kernels never store them, so this recomputes."""
        (keys, _, tables), places, heads = context.cache[self.group], context.inputs.places, self._heads()
        query, _, _ = split_heads(self.qkv(x, norm), heads, self._rotation(context))
        pages, length = tables[places[0, TABLE]], int(places[0, END])
        held = read_pages(keys[self.layer], pages, length, heads.size, transposed=self.backend == "cpu")
        return probabilities(query, held, places, heads, None)[0]

    def _rotation(self, context: Context) -> Tensor | None:
        return None if self.rotation is None else context.rotations[self.rotation]

    def _heads(self) -> Heads:
        config = self.config
        query_norm = None if self.query_norm is None else self.query_norm.weight
        key_norm = None if self.key_norm is None else self.key_norm.weight
        return Heads(
            self.queries, config.head_dim, config.scale, config.window, config.softcap, query_norm, key_norm, self.eps
        )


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

    def forward(self, x: Tensor, norm: Normalization, residual: Tensor | None, context: Context) -> Tensor:
        (state,), handovers = context.cache[self.group], context.inputs.handovers
        y = convolution(self.input(x, norm), self.weight, self.bias, state, self.layer, handovers, backend=self.backend)
        return self.output(y, residual=residual)
