"""The shape of a decoder, and the table that maps a checkpoint's tensors onto it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Channels i and i + len(frequencies) of a head turn by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # This multiplies the cosines and sines.


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int = 0  # A token sees this many keys, its own included. With 0 there is no limit.
    softcap: float = 0.0
    qk_norm: bool = False  # True if each query and key head gets an RMS norm before rope.
    qkv_bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class ConvolutionConfig:
    taps: int  # A token's output depends on this many tokens, its own included.
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    hidden_dim: int
    activation: Activation
    gated: bool
    bias: bool = False


@dataclass(frozen=True)
class BlockConfig:
    """A mixer carries information from token to token. A feed-forward then works on each token alone."""

    mixer: AttentionConfig | ConvolutionConfig
    feed_forward: MlpConfig


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Everything that shapes the forward pass. Equal configs share a compiled step."""

    vocab_size: int
    dim: int
    max_positions: int
    layers: tuple[BlockConfig, ...]
    tied: bool

    norm: Literal["layer", "rms"]  # Layer norms have a bias, and RMS norms do not.
    norm_eps: float
    post_norms: bool = False  # True if each branch's output is normalised before it joins the residual stream.

    position_tables: tuple[int, ...] = ()  # The rows of each learned table. GPT-2 has one, and GLM up to two.
    embedding_scale: float = 1.0
    logit_softcap: float = 0.0
    prefix_lm: bool = False  # True if the model was trained to fill blanks from a bidirectional context.
    unified_multitask_encoding: bool = False  # With one position table, an appended [MASK] counts like [gMASK].

    @property
    def attentions(self) -> list[AttentionConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    def with_attention(self, **changes: Any) -> Self:
        """A copy in which every attention layer has these settings."""
        layers = (
            replace(layer, mixer=replace(layer.mixer, **changes)) if isinstance(layer.mixer, AttentionConfig) else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a checkpoint, and the parts of the decoder that it fills. `Decoder.parts` has their names."""

    names: tuple[str, ...]  # These are the spellings that checkpoints use. The first one present is read.
    parts: tuple[str, ...]  # There is more than one if the tensor stacks them along its output dimension.
    transposed: bool = False  # True if it is stored as [inputs, outputs].
    offset: float = 0.0  # This is added in float32. Gemma stores a norm's weight less one.


@dataclass(frozen=True)
class Architecture:
    """What a family's reader makes of `config.json`."""

    config: DecoderConfig
    tensors: tuple[StoredTensor, ...]
