"""Per-layer embeddings. Their table is large, but a token reads only one row of it."""

from torch import Tensor, nn

from lockstep.kernels.ops.lookup import select_columns
from lockstep.models.config import LayerInputsConfig
from lockstep.models.layers.builder import Builder, Context
from lockstep.models.sharding.shard import Axis
from lockstep.support.exact import power


class LayerEmbeddings(nn.Module):
    """Gives all the blocks their inputs at once: a row of a table, plus a projection of the token's main embedding."""

    def __init__(self, config: LayerInputsConfig, build: Builder) -> None:
        super().__init__()
        self.layers = len(build.config.layers)
        width = Axis.whole(self.layers * config.dim)
        self.table = build.embedding("layer_embedding", config.vocab_size, width.size, power(config.dim, 0.5))
        self.projection = build.project_in({"layer_projection": width}, scale=power(build.config.dim, -0.5))
        self.norm = build.norm("layer_projection_norm", config.dim)

    def forward(self, ids: Tensor, embedded: Tensor, context: Context) -> Tensor:
        projected = self.projection(embedded, adapters=context.adapters)
        return self.norm(projected, self.table(ids, adapters=context.adapters), groups=self.layers)


class LayerInput(nn.Module):
    """The branch that gates one block's input by the residual stream. It is narrow, so every rank has all of it."""

    def __init__(self, config: LayerInputsConfig, block: int, build: Builder) -> None:
        super().__init__()
        width, self.backend = Axis.whole(config.dim), build.storage.backend
        self.start, self.count = block * config.dim, config.dim
        # The input is a sum of two terms, and this scale gives it the size of one.
        self.gate = build.project_in({"input_gate": width}, activation=config.activation, scale=power(2, -0.5))
        self.output = build.project({"input_output": Axis.whole(build.config.dim)}, width)
        self.post_norm = build.norm("input_post_norm", build.config.dim)

    def forward(self, x: Tensor, factor: Tensor | None, context: Context) -> Tensor:
        assert context.layer_inputs is not None
        own = select_columns(context.layer_inputs, self.start, self.count, backend=self.backend)
        gated = self.gate(x, times=own, adapters=context.adapters)
        return self.post_norm(self.output(gated, adapters=context.adapters), x, factor)
