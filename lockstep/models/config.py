"""The shape of a decoder, and the table that maps a checkpoint's tensors onto it."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Channels i and i + len(frequencies) of a head turn by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # Multiplies the cosines and sines.


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """What may differ from one block to the next."""

    attention_scale: float
    rope: Rope | None = None
    window: int = 0  # A token sees this many keys, its own included; 0 is no limit.


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Everything that shapes the forward pass. Equal configs share a compiled step."""

    vocab_size: int
    dim: int
    hidden_dim: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    layers: tuple[LayerConfig, ...]
    tied: bool

    norm: Literal["layer", "rms"]  # Layer norms have a bias, RMS norms do not.
    norm_eps: float
    post_norms: bool = False  # Normalise each branch's output before it joins the residual stream.
    qk_norm: bool = False  # An RMS norm on each query and key head, before rope.

    activation: Activation
    gated: bool
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False

    position_tables: tuple[int, ...] = ()  # Rows of each learned table: GPT-2 has one, GLM up to two.
    embedding_scale: float = 1.0
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    prefix_lm: bool = False  # Trained to fill blanks from a bidirectional context.
    unified_multitask_encoding: bool = False  # With one position table, an appended [MASK] counts like [gMASK].


@dataclass(frozen=True)
class Source:
    """One tensor of a checkpoint and the parts of the decoder that it fills.

    Parts end in `.weight` or `.bias`. They are `embedding`, `positions.<table>`, `norm`, `head` (untied
    models only) and, after `blocks.<layer>.`: `attention_norm`, `query`, `key`, `value`, `query_norm`,
    `key_norm`, `attention_output`, `attention_post_norm`, `mlp_norm`, `gate`, `up`, `down`, `mlp_post_norm`.
    """

    names: tuple[str, ...]  # The spellings that checkpoints use; the first one present is read.
    parts: tuple[str, ...]  # More than one if the tensor stacks them along its output dimension.
    transposed: bool = False  # Stored as [inputs, outputs].
    offset: float = 0.0  # Added in float32: Gemma stores a norm's weight less one.


@dataclass(frozen=True)
class Architecture:
    """What a family's reader makes of `config.json`."""

    config: DecoderConfig
    sources: tuple[Source, ...]
