"""The one decoder that every model family runs on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.ops.attention import Heads, attention
from lockstep.kernels.ops.lookup import select
from lockstep.models.cache import KVCache
from lockstep.models.config import DecoderConfig
from lockstep.models.inputs import Batch
from lockstep.models.layers import Embedding, Linear, Normalization, Rotary, Storage
from lockstep.torchtune.cache import CursorCache, flatten_rectangle


class Block(nn.Module):
    """Attention and a feed-forward network, each added to the residual stream."""

    def __init__(self, config: DecoderConfig, layer: int, storage: Storage) -> None:
        super().__init__()
        self.config, self.layer, self.backend = config, layer, storage.backend
        dim, head_dim, hidden_dim = config.dim, config.head_dim, config.hidden_dim

        def norm(size: int) -> Normalization:
            return Normalization(size, config, storage.backend)

        def matrix(outputs: int, inputs: int) -> Matrix:
            return Matrix(outputs, inputs, storage.blocks, storage.backend)

        self.attention_norm = norm(dim)
        self.qkv = Linear(matrix((config.heads + 2 * config.kv_heads) * head_dim, dim), bias=config.qkv_bias)
        self.query_norm = norm(head_dim) if config.qk_norm else None
        self.key_norm = norm(head_dim) if config.qk_norm else None
        self.attention_output = Linear(matrix(dim, config.heads * head_dim), bias=config.attention_output_bias)
        self.attention_post_norm = norm(dim) if config.post_norms else None

        self.mlp_norm = norm(dim)
        expansion = matrix(2 * hidden_dim if config.gated else hidden_dim, dim)
        self.up = Linear(expansion, bias=config.mlp_bias, activation=config.activation, gated=config.gated)
        self.down = Linear(matrix(dim, hidden_dim), bias=config.mlp_bias)
        self.mlp_post_norm = norm(dim) if config.post_norms else None

    def heads(self) -> Heads:
        config, layer = self.config, self.config.layers[self.layer]
        query_norm = None if self.query_norm is None else self.query_norm.weight
        key_norm = None if self.key_norm is None else self.key_norm.weight
        return Heads(
            config.heads, config.head_dim, layer.attention_scale, layer.window, config.attention_softcap,
            query_norm, key_norm, config.norm_eps,
        )  # fmt: skip

    def forward(
        self, x: Tensor, cache: KVCache, places: Tensor, rotation: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        qkv = self.qkv(x, norm=self.attention_norm)
        attended = attention(qkv, *cache, self.layer, places, self.heads(), rotation, mask, backend=self.backend)
        x = _add_branch(x, attended, self.attention_output, self.attention_post_norm)
        return _add_branch(x, self.up(x, norm=self.mlp_norm), self.down, self.mlp_post_norm)


def _add_branch(x: Tensor, branch: Tensor, projection: nn.Module, post_norm: nn.Module | None) -> Tensor:
    return projection(branch, residual=x) if post_norm is None else post_norm(projection(branch), residual=x)


class TransformerDecoder(nn.Module):
    """A decoder-only transformer for inference. `load_model` makes one from a checkpoint.

    Calling it, and the methods about caches, follow torchtune's class of the same name.
    """

    def __init__(self, config: DecoderConfig, storage: Storage) -> None:
        super().__init__()
        self._config, self._storage = config, storage
        self._caches: CursorCache | None = None
        backend = storage.backend

        table = Matrix(config.vocab_size, config.dim, storage.vocabulary, backend)
        self.tok_embeddings = Embedding(table, config.embedding_scale)
        self._positions = nn.ModuleList(
            Embedding(Matrix(rows, config.dim, storage.positions, backend)) for rows in config.position_tables
        )
        ropes = list(dict.fromkeys(layer.rope for layer in config.layers if layer.rope))
        self._rotaries = nn.ModuleList(Rotary(rope, backend) for rope in ropes)
        self._rotary_of_layer = [ropes.index(layer.rope) if layer.rope else None for layer in config.layers]
        self._blocks = nn.ModuleList(Block(config, layer, storage) for layer in range(len(config.layers)))
        self._norm = Normalization(config.dim, config, backend)
        head = table if config.tied else Matrix(config.vocab_size, config.dim, storage.vocabulary, backend)
        self._head = Linear(head, softcap=config.logit_softcap, precise=True)

    def _run(self, batch: Batch, cache: KVCache, mask: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """The forward pass: logits `[wanted, vocab]`, and `layers + 1` hidden states `[inspected, dim]`.

        State 0 is the embedding and state i the output of block i. The last has had the final norm.
        """
        backend = self._storage.backend
        x = self.tok_embeddings(batch.ids)
        for table, positions in zip(self._positions, (batch.positions, batch.second_positions), strict=False):
            x = table(positions, residual=x)
        states = []
        for block, rotation in zip(self._blocks, self._rotations(batch.positions), strict=True):
            states.append(select(x, batch.inspected, backend=backend))
            x = block(x, cache, batch.places, rotation, mask)
        states.append(self._norm(select(x, batch.inspected, backend=backend)))
        return self._head(select(x, batch.wanted, backend=backend), norm=self._norm), states

    def _rotations(self, positions: Tensor) -> list[Tensor | None]:
        """One for each layer. Layers with the same rope share theirs."""
        rotations = [rotary(positions) for rotary in self._rotaries]
        return [None if rotary is None else rotations[rotary] for rotary in self._rotary_of_layer]

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        input_pos: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
        output_hidden_states: bool = False,
        _last_only: bool = False,
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """Float32 logits `[batch, length, vocab]` for `tokens` `[batch, length]`.

        `mask` is boolean `[batch, length, keys]`, True where a token may attend; the default is causal. Or
        `padding_mask` `[batch, cached + length]`, True on real tokens, gives both the mask and the positions.
        With `output_hidden_states`, a list of `layers + 1` tensors `[batch, length, dim]` is returned too.
        """
        batch, cache, mask = flatten_rectangle(
            self._config,
            self._caches,
            tokens,
            mask,
            input_pos,
            padding_mask,
            _last_only,
            output_hidden_states,
        )
        logits, states = self._run(batch, cache, mask)
        if self._caches is not None:
            self._caches.cursor.add_(tokens.shape[1])
        logits = logits.unflatten(0, (len(tokens), -1))
        return (logits, [state.unflatten(0, tokens.shape) for state in states]) if output_hidden_states else logits

    def setup_caches(
        self,
        batch_size: int,
        dtype: torch.dtype,
        *,
        encoder_max_seq_len: int | None = None,
        decoder_max_seq_len: int | None = None,
    ) -> None:
        """Allocate a KV cache. From then on each call continues where the last one ended."""
        if encoder_max_seq_len is not None:
            raise ValueError("this model has no encoder, so encoder_max_seq_len must be None")
        capacity = self.max_seq_len if decoder_max_seq_len is None else decoder_max_seq_len
        self._caches = CursorCache(self._config, batch_size, capacity, dtype, self._norm.weight.device)

    def reset_caches(self) -> None:
        if self._caches is None:
            raise RuntimeError("there are no caches to reset: call setup_caches first")
        self._caches.cursor.zero_()

    def caches_are_enabled(self) -> bool:
        return self._caches is not None

    caches_are_setup = caches_are_enabled

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """The weights as the kernels read them, which are buffers. Programs look here for a model's device."""
        return (buffer for name, buffer in self.named_buffers(recurse=recurse) if not name.startswith("_caches."))

    @property
    def decoder_max_cache_seq_len(self) -> int | None:
        return None if self._caches is None else self._caches.capacity

    @property
    def max_seq_len(self) -> int:
        return self._config.max_positions
