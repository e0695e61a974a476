"""The decoder behind the interface of torchtune's `TransformerDecoder`."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from lockstep.kernels.backends import resolve_backend, resolve_device
from lockstep.kernels.formats.matrix import DENSE_FORMATS, Matrix
from lockstep.models.checkpoint.folder import ModelSource, open_checkpoint
from lockstep.models.checkpoint.hub import Token
from lockstep.models.decoder import Decoder
from lockstep.models.inventory import architecture_of
from lockstep.models.layers.basic import Embedding
from lockstep.models.loading import load_decoder
from lockstep.models.storage import WEIGHTS, choose_storage
from lockstep.support.checks import check_choice, integer
from lockstep.support.cores import usable_cores
from lockstep.torchtune.cache import ContiguousCache
from lockstep.torchtune.inputs import flatten_call

# What the keys of a `state_dict` were in version 0.1.0, and what they are now. These apply in order.
_RENAMED = {
    r"^tok_embeddings\.": "_embedding.",
    r"\.attention_(post_)?norm\.": r".mixer_\1norm.",
    r"\.mlp_(post_)?norm\.": r".feed_forward_\1norm.",
    r"^(_blocks\.\d+)\.(?:attention_)?(qkv|query_norm|key_norm|output)\.": r"\1.mixer.\2.",
    r"^(_blocks\.\d+)\.(up|down)\.": r"\1.feed_forward.\2.",
    r"^_(?!decoder\.)": "_decoder.",
}


class TransformerDecoder(nn.Module):
    """A decoder-only transformer for inference. `load_model` makes one from a checkpoint.

    Calling it, and the methods about caches, follow torchtune's class of the same name.
    """

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._decoder = decoder
        self._caches: ContiguousCache | None = None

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
        arguments = tokens, mask, input_pos, padding_mask, _last_only, output_hidden_states
        logits, hidden = self._decoder(*flatten_call(self._decoder, self._caches, *arguments))
        if self._caches is not None:
            self._caches.cursor.add_(tokens.shape[1])
        logits = logits.unflatten(0, (len(tokens), -1))
        return (logits, [state.unflatten(0, tokens.shape) for state in hidden]) if output_hidden_states else logits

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
        self._caches = ContiguousCache(self._decoder, batch_size, capacity, dtype)

    def reset_caches(self) -> None:
        if self._caches is None:
            raise RuntimeError("there are no caches to reset: call setup_caches first")
        self._caches.cursor.zero_()

    def caches_are_enabled(self) -> bool:
        return self._caches is not None

    caches_are_setup = caches_are_enabled

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """The weights as the kernels read them, which are buffers. Programs look here for a model's device."""
        return self._decoder.buffers(recurse)

    @property
    def tok_embeddings(self) -> Embedding:
        return self._decoder.embedding

    @property
    def decoder_max_cache_seq_len(self) -> int | None:
        return None if self._caches is None else self._caches.capacity

    @property
    def max_seq_len(self) -> int:
        return self._decoder.config.max_positions

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the model, as `to`, `half` and the like do. A new dtype reaches only the dense weight matrices.

        The kernels need norms, biases and rotary frequencies in float32, and quantised weights and caches as they are.
        """
        target = fn(torch.empty(0, dtype=torch.float32, device=self._decoder.device))
        formats = {dtype: name for name, dtype in DENSE_FORMATS.items()}
        if target.dtype not in formats:
            raise TypeError(f"a model's weights can be float32, bfloat16 or float16, not {target.dtype}")
        if self._decoder.storage.backend == "cpu" and target.device.type not in ("cpu", "meta"):
            raise ValueError(f'these weights are laid out for a CPU: call load_model(..., device="{target.device}")')

        def keeping_dtype(tensor: Tensor) -> Tensor:
            return fn(tensor) if fn(tensor.new_empty(0)).dtype == tensor.dtype else tensor.to(target.device)

        super()._apply(keeping_dtype, recurse)
        for matrix in self.modules():
            if isinstance(matrix, Matrix) and matrix.format in DENSE_FORMATS:
                matrix.format = formats[matrix._apply(fn).data.dtype]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **keywords: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            for old, new in _RENAMED.items():
                name = re.sub(old, new, name)
            state_dict[prefix + name] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *others, **keywords)


def load_model(
    model: ModelSource,
    *,
    revision: str | None = None,
    token: Token = None,
    gguf_file: str | None = None,
    weights: str = "exact",
    backend: str = "auto",
    device: str | torch.device = "cpu",
    cache_dir: str | os.PathLike[str] | None = None,
    max_seq_len: int | None = None,
) -> TransformerDecoder:
    """Load a decoder from any model that `Engine.load` takes. The options are those of that method."""
    check_choice("weights", weights, WEIGHTS)
    resolved = resolve_device(device, backend)
    checkpoint = open_checkpoint(model, revision, token, gguf_file)
    architecture = architecture_of(checkpoint, None if max_seq_len is None else integer("max_seq_len", max_seq_len, 1))
    architecture.config.check_length(max_seq_len)
    storage = choose_storage(checkpoint, architecture, weights, resolve_backend(backend, resolved, cache_dir), resolved)
    return TransformerDecoder(load_decoder(checkpoint, architecture, storage, resolved, usable_cores())).eval()
