"""Checked access to `config.json`, which also notices the options that a reader passed over."""

import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from lockstep.models.config import Activation
from lockstep.support.errors import CheckpointError

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# Options that change what a model computes, each with the value at which it does nothing. Configs also carry
# any number of notes from the tools that wrote them, so a key that is not listed here is no error.
_NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_bias": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "compression_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "layer_types": None,
    "lm_head_bias": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "mlp_bias": False,
    "no_rope_layers": None,
    "num_experts": 1,
    "num_local_experts": 1,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "qk_layernorm": False,
    "quantization": None,
    "query_pre_attn_scalar": None,
    "relative_encoding": False,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_parameters": None,
    "rope_scaling": None,
    "rope_traditional": False,
    "sliding_window": None,
    "spell_length": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
    "use_qk_norm": False,
}
# A reader's work grows with these three, so a damaged config has to be refused before it starts.
_MAX_LAYERS, MAX_HEAD_DIM, MAX_EXPERTS = 1024, 4096, 1 << 16  # The experts of all layers count together.
MAX_SIZE = 1 << 22  # No model has a larger width or vocabulary, and PyTorch cannot multiply sizes that are far larger.
_ENDLESS = 1 << 62  # No sequence is longer, and the kernels' integers can hold this.


class Settings:
    """A key that is absent or null takes the caller's default; without a default it is required."""

    def __init__(self, values: dict[str, Any], prefix: str = "", max_seq_len: int | None = None) -> None:
        self.max_seq_len = max_seq_len  # The user has asked for sequences of this length.
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """The unchecked value. Here alone, null does not mean the default."""
        self._read.add(key)
        return self._values.get(key, default)

    def accept(self, *keys: str) -> None:
        """Declare that these options have no effect on this model."""
        self._read.update(keys)

    def size(self, key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        """A positive integer that gives tensors their shapes."""
        size = self.length(key, default)
        return size if size <= most else self.fail(key, f"must be at most {most}")

    def length(self, key: str, default: int | None = None) -> int:
        """A positive number of tokens. A config may write any huge one to say that there is no limit."""
        length = self._checked(key, default, "a positive integer", lambda value: _is_count(value) and value > 0)
        return min(length, _ENDLESS)

    def count(self, key: str, default: int | None = None) -> int:
        return self._checked(key, default, "an integer from 0 up", _is_count)

    def layers(self, key: str, default: int) -> int:
        return self.size(key, default, _MAX_LAYERS)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, "a positive number that float32 can hold", is_positive))

    def numbers(self, key: str, default: list[int]) -> list[int]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, int) for item in value)

        return self._checked(key, default, "a list of integers", is_valid)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, default, "true or false", lambda value: value in (True, False)))

    def section(self, key: str) -> dict[str, Any]:
        return self._checked(key, {}, "an object", lambda value: isinstance(value, dict))

    def subsection(self, key: str) -> "Settings":
        """A section whose errors name its keys in full."""
        return Settings(self.section(key), f"{self._prefix}{key}.")

    def choice(self, key: str, default: str, choices: Iterable[str]) -> str:
        names = list(choices)
        return self._checked(key, default, f"one of {', '.join(names)}", names.__contains__)

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS[self.choice(key, default, _ACTIVATIONS)]

    def window(self, default: int | None) -> int:
        """The sliding window, or 0 if it is null."""
        return self.length("sliding_window", default) if self.get("sliding_window", default) not in (None, 0) else 0

    def number_or_zero(self, key: str, default: float | None) -> float:
        """A positive number, or 0 if it is null or 0."""
        return self.number(key, default) if self.get(key, default) not in (None, 0) else 0.0

    def layer_types(self, layers: int, supported: tuple[str, ...]) -> list[str] | None:
        """The type of each layer, if the config lists them."""
        listed = self.get("layer_types")
        if listed is not None and (not isinstance(listed, list) or len(listed) != layers):
            self.fail("layer_types", f"must list {layers} layers")
        for kind in listed or ():
            if kind not in supported:
                self.fail("layer_types", f"holds the unsupported type {kind!r}")
        return listed

    def head_dim(self, dim: int, heads: int) -> int:
        """The width of a head in a model whose heads share out the residual stream."""
        if dim % heads:
            raise CheckpointError(f"config.json: a width of {dim} cannot be split into {heads} heads")
        return dim // heads

    def reach(self, positions: int) -> int:
        """How many of `positions` hold without the options that a reader passed over. Some act only past a length."""
        for key in {"sliding_window", "attention_chunk_size"}.intersection(self.unread()):
            if _is_count(length := self._values[key]) and length >= min(self.max_seq_len or positions, positions):
                positions = min(positions, self.length(key))
            elif length and _is_count(length):
                self.fail(key, "is not supported for this family, unless max_seq_len stays within it")
        if chunks := self.section("dual_chunk_attention_config"):
            positions = min(positions, Settings(chunks, "dual_chunk_attention_config.").length("chunk_size"))
        return min(positions, _ENDLESS)

    def unread(self) -> list[str]:
        return [key for key, value in self._values.items() if key not in self._read and value is not None]

    def refuse_ignored(self, model_type: str) -> None:
        for key in self.unread():
            if key in _NEUTRAL and self._values[key] != _NEUTRAL[key]:
                self.fail(key, f"is not supported for {model_type} models")

    def fail(self, key: str, problem: str) -> NoReturn:
        value = f" = {reprlib.repr(self._values[key])}" if key in self._values else ""
        raise CheckpointError(f"config.json: {self._prefix}{key}{value} {problem}")

    def _checked(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self.get(key)
        if value is None:
            value = default
        return value if is_valid(value) else self.fail(key, f"must be {expected}")


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-38 < value < 3e38


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
