"""The function that gets compiled."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from lockstep.kernels.ops.sample import sample
from lockstep.models.cache import KVCache
from lockstep.models.decoder import TransformerDecoder
from lockstep.models.inputs import Batch
from lockstep.models.sharding.sampling import sample_shards
from lockstep.models.sharding.shard import Shard

# Takes the fields of a `Batch` and then `sample`'s settings and counters. Returns the fields of a `Draw` and
# the logits, followed by the hidden states if any tokens are inspected.
StepFunction = Callable[..., Sequence[Tensor]]
PLAIN_OUTPUTS = 4


class Step(nn.Module):
    """The forward pass and the fused sampler, in one graph. With a `shard`, the logits are that shard's."""

    keys: Tensor
    values: Tensor

    def __init__(self, model: TransformerDecoder, cache: KVCache, shard: Shard | None = None) -> None:
        super().__init__()
        self.model, self.backend, self.shard = model, model._storage.backend, shard
        self.register_buffer("keys", cache.keys)
        self.register_buffer("values", cache.values)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *batch, settings, counters = inputs
        logits, states = self.model._run(Batch(*batch), KVCache(self.keys, self.values))
        if self.shard is None:
            return *sample(logits, settings, counters, backend=self.backend), logits, *states
        first_token = self.shard.of(self.model._config.vocab_size).start
        return *sample_shards(logits, settings, counters, first_token, self.backend), logits, *states
