"""The one decoder that every model family runs on."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from lockstep.kernels.ops.adapters import Adapters
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import select
from lockstep.models.config import DecoderConfig
from lockstep.models.inputs import StepInputs
from lockstep.models.layers.attention import Attention
from lockstep.models.layers.basic import Embedding, Linear, Rotary, Site
from lockstep.models.layers.block import Block
from lockstep.models.layers.builder import Builder, Context, Storage
from lockstep.models.layers.layer_inputs import LayerEmbeddings
from lockstep.models.sharding.ranks import Ranks
from lockstep.models.sharding.shard import WHOLE, Axis, Shard, SplitError
from lockstep.models.state import Group


class Decoder(nn.Module):
    """A decoder-only model, or one rank's `shard` of it. It starts without memory, and it keeps no cache.

    `parts` says where each weight of a checkpoint goes, and `states` how many layers need each kind of state.
    A shard's logits are those of the tokens in `vocabulary` alone. Its hidden states are whole.
    """

    def __init__(self, config: DecoderConfig, storage: Storage, shard: Shard = WHOLE) -> None:
        super().__init__()
        build = Builder(config, storage, shard)
        tokens, width = shard.split(config.vocab_size), Axis.whole(config.dim)
        self.config, self.storage, self.shard, self.vocabulary = config, storage, shard, tokens.own
        self.parts, self.states, self._constants = build.parts, build.states, build.constants

        self.embedding = build.embedding("embedding", config.vocab_size, config.dim, config.embedding_scale)
        self.layer_embeddings = config.layer_inputs and LayerEmbeddings(config.layer_inputs, build)
        self.positions = nn.ModuleList()
        for number, rows in enumerate(config.position_tables):
            self.positions.append(Embedding(build.matrix(f"positions.{number}", rows, config.dim)))
            build.weight(f"positions.{number}.weight", self.positions[-1], "matrix", Axis.whole(rows), width)

        self.blocks = nn.ModuleList(
            Block(layer, number, build.within(f"blocks.{number}.")) for number, layer in enumerate(config.layers)
        )
        self.rotaries = nn.ModuleList(Rotary(rope, storage.backend) for rope in build.ropes)
        for rotary, rope in zip(self.rotaries, build.ropes, strict=True):
            build.constant(rotary, "frequencies", rope.frequencies)
        self.norm = build.norm("norm", config.dim)
        head = self.embedding.matrix if config.tied else build.matrix("head", len(tokens.own), config.dim)
        self.head = Linear(head, softcap=config.logit_softcap, scale=config.logit_scale, precise=True)
        if not config.tied:
            build.weight("head.weight", self.head, "matrix", tokens, width)
        sites = [module for module in self.modules() if isinstance(module, Site)]
        self.sites = len(sites)
        for number, site in enumerate(sites):
            site.number = number

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def fill_constants(self) -> None:
        """Write the values that no checkpoint stores, once the buffers have memory."""
        for owner, attribute, values in self._constants:
            buffer = getattr(owner, attribute)
            buffer.copy_(buffer.new_tensor(values))

    def forward(
        self, inputs: StepInputs[Tensor], cache: Sequence[Group], mask: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        """The logits `[logit rows, vocab]`, and `layers + 1` hidden states `[state rows, dim]`.

        Hidden state 0 is the embedding, and hidden state i is the output of block i. The last has had the final norm.
        """
        x, context = self.begin(inputs, cache, mask, adapters)
        backend, hidden = self.storage.backend, []
        for block in self.blocks:
            hidden.append(select(x, inputs.state_rows, backend=backend))
            x = block(x, context)
        hidden.append(self.norm(select(x, inputs.state_rows, backend=backend)))
        of_rows = None if adapters is None else adapters._replace(slots=inputs.logit_adapters)
        return self.head(select(x, inputs.logit_rows, backend=backend), self.norm, adapters=of_rows), hidden

    def begin(
        self, inputs: StepInputs[Tensor], cache: Sequence[Group], mask: Tensor | None, adapters: Adapters | None = None
    ) -> tuple[Tensor, Context]:
        """Embed the tokens, and gather the context. The two are what the first block is given."""
        context, x = self._context(inputs, cache, mask, adapters), self.embedding(inputs.ids, adapters=adapters)
        for table, positions in zip(self.positions, (inputs.positions, inputs.second_positions), strict=False):
            x = table(positions, residual=x, adapters=adapters)
        if self.layer_embeddings:
            context = context._replace(layer_inputs=self.layer_embeddings(inputs.ids, x, context))
        return x, context

    def logits_of(self, hidden: Tensor, capped: bool = True, adapters: Adapters | None = None) -> Tensor:
        """The output layer alone, on `hidden` `[rows, dim]`. The result covers the whole vocabulary.

        If there are `adapters`, they have one slot, which serves all the rows.
        """
        adapters = adapters and adapters._replace(slots=adapters.slots.expand(len(hidden)).contiguous())
        head, softcap = self.head, self.head.softcap if capped else 0.0
        logits = linear(
            hidden, head.matrix, softcap=softcap, scale=head.scale, precise=True, adapters=head.own(adapters)
        )
        return self._join(logits, dim=1)

    def attention_weights(
        self, inputs: StepInputs[Tensor], cache: Sequence[Group], hidden: Tensor, adapters: Adapters | None = None
    ) -> Tensor:
        """The weights `[attention layers, heads, keys]` of one token in the cache, from its `hidden` states."""
        context = self._context(inputs, cache, None, adapters)
        weights = [
            block.mixer.weights(hidden[number, None], block.mixer_norm, context)
            for number, block in enumerate(self.blocks)
            if isinstance(block, Block) and isinstance(block.mixer, Attention)
        ]
        return self._join(torch.stack(weights), dim=1)

    def _context(
        self, inputs: StepInputs[Tensor], cache: Sequence[Group], mask: Tensor | None, adapters: Adapters | None
    ) -> Context:
        return Context(inputs, cache, [rotary(inputs.positions) for rotary in self.rotaries], mask, adapters)

    def _join(self, x: Tensor, dim: int) -> Tensor:
        return Ranks.current().concatenate(x, dim) if self.shard.ranks > 1 else x


def build_decoder(config: DecoderConfig, storage: Storage, shard: Shard) -> Decoder:
    """Make a `Decoder`. If the model cannot be split in this way, the error lists the ways in which it can."""
    try:
        return Decoder(config, storage, shard)
    except SplitError as error:
        sizes = []
        for ranks in range(1, 129):
            with suppress(SplitError):
                sizes.append(str(Decoder(config, storage, Shard(0, ranks)).shard.ranks))
        raise ValueError(
            f"{error} cannot be split over {shard.ranks} ranks: the sizes that work are {', '.join(sizes)}"
        ) from None
