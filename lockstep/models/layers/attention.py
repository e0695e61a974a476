"""The mixer that remembers a key and a value for each token."""

from torch import Tensor, nn

from lockstep.kernels.ops.attention import (
    END,
    TABLE,
    Heads,
    attention,
    probabilities,
    query_scales,
    read_pages,
    split_heads,
)
from lockstep.models.config import AttentionConfig
from lockstep.models.layers.basic import Normalization
from lockstep.models.layers.builder import Builder, Context
from lockstep.models.sharding.norm import normalize_over_ranks
from lockstep.models.sharding.shard import SplitError
from lockstep.models.state import PagedState


class Attention(nn.Module):
    """Grouped-query attention. The ranks share out its heads."""

    sinks: Tensor | None

    def __init__(self, config: AttentionConfig, build: Builder) -> None:
        super().__init__()
        shard, size, unit = build.shard, config.head_dim, build.column_unit("attention_output")
        if shard.ranks > 1 and (config.kv_heads % shard.ranks or config.heads * size % (shard.ranks * unit)):
            grouped = f" in groups of {unit} quantised columns" if unit > 1 else ""
            raise SplitError(f"{config.heads} heads and {config.kv_heads} key-value heads{grouped}")
        queries, keys = shard.split(config.heads * size), shard.split(config.kv_heads * size)
        self.config, self.backend, self.eps = config, build.storage.backend, build.config.norm_eps
        self.queries, self.kv_heads = config.heads // shard.ranks, config.kv_heads // shard.ranks
        self.writes = writes = config.keys_from is None

        outputs = {"query": queries, "key": keys, "value": keys} if writes else {"query": queries}
        self.qkv = build.project_in(outputs, bias=config.qkv_bias)
        per_head = config.qk_norm == "head"
        self.query_norm = build.norm("query_norm", size if per_head else queries) if config.qk_norm else None
        self.key_norm = build.norm("key_norm", size if per_head else keys) if config.qk_norm and writes else None
        self.value_norm = build.plain_norm(size) if config.value_norm and writes else None
        build.vector(self, "sinks", shard.split(config.heads) if config.sinks else None)
        self.gate = None
        if config.gated:
            self.gate = build.project_in({"attention_gate": queries}, bias=config.qkv_bias, activation="sigmoid")
        self.output = build.project_out("attention_output", queries, bias=config.output_bias)

        if config.keys_from is None:
            self.group, self.layer = build.state(PagedState(self.kv_heads, size, config.window))
        else:
            self.group, self.layer = build.state_of(config.keys_from)
        self.rotation = None if config.rope is None else build.rotation(config.rope)

    def forward(self, x: Tensor, norm: Normalization | None, residual: Tensor | None, context: Context) -> Tensor:
        keys, values, tables = context.cache[self.group]
        attended = attention(
            self._project(x, norm, context), keys, values, tables, self.layer, context.inputs.places,
            self._heads(context), self._rotation(context), context.mask, backend=self.backend,
        )  # fmt: skip
        if self.gate:
            attended = self.gate(x, norm, times=attended, adapters=context.adapters)
        return self.output(attended, residual=residual, adapters=context.adapters)

    def weights(self, x: Tensor, norm: Normalization | None, context: Context) -> Tensor:
        """One cached token's attention weights, `[heads, keys]`. The kernels never store them, so this recomputes."""
        (keys, _, tables), places, heads = context.cache[self.group], context.inputs.places, self._heads(context)
        query, _, _ = split_heads(self._project(x, norm, context), heads, self._rotation(context), keys.dtype)
        pages, length = tables[places[0, TABLE]], int(places[0, END])
        held = read_pages(keys[self.layer], pages, length, heads.size, transposed=self.backend == "cpu")
        return probabilities(query, held, places, heads, None)[0]

    def _project(self, x: Tensor, norm: Normalization | None, context: Context) -> Tensor:
        """The queries, keys and values, after those of their norms that the attention op does not take in."""
        qkv, size = self.qkv(x, norm, adapters=context.adapters), self.config.head_dim
        for own, start in (self.query_norm, 0), (self.key_norm, self.queries * size):
            if own and self.config.qk_norm == "token":
                is_split = self.queries < self.config.heads
                qkv = normalize_over_ranks(qkv, own.terms(), start) if is_split else own(qkv, start=start)
        if self.value_norm:
            qkv = self.value_norm(qkv, start=(self.queries + self.kv_heads) * size, groups=self.kv_heads)
        return qkv

    def _rotation(self, context: Context) -> Tensor | None:
        return None if self.rotation is None else context.rotations[self.rotation]

    def _heads(self, context: Context) -> Heads:
        config = self.config
        heads = Heads(
            self.queries, config.head_dim, config.scale, config.window, config.softcap,
            eps=self.eps, sinks=self.sinks, writes=self.writes,
        )  # fmt: skip
        if self.query_norm and config.qk_norm == "head":  # The op takes both norms, even if there are no keys.
            heads = heads._replace(
                query_norm=self.query_norm.weight, key_norm=(self.key_norm or self.query_norm).weight
            )
        if config.sharpening:
            scales = query_scales(context.inputs.positions, *config.sharpening, backend=self.backend)
            heads = heads._replace(query_scales=scales)
        return heads
