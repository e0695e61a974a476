"""Checked access to the metadata that gives a model's shape. Its keys begin with the name of the architecture."""

from fnmatch import filter as matching
from typing import Any

from lockstep.models.checkpoint.gguf.header import Header
from lockstep.models.families.settings import Settings

# A file may give these for each layer even if all its layers agree.
_PER_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "expert_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
)
# Keys that change what a model computes, each with the values at which it does nothing. Some architectures read
# them, and in the others they are errors. As in config.json, a key that is not listed is ignored.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window_pattern": (),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "decision.block_count": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # These mean a softmax.
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "hidden_activation": (),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}


class Hyperparameters(Settings):
    """Keys are spelled without the architecture's name. What the keys leave unsaid shows in the `tensors`."""

    def __init__(self, header: Header, architecture: str) -> None:
        prefix = f"{architecture}."
        values = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
        for key in _PER_LAYER:
            if isinstance(listed := values.get(key), list) and len(set(listed)) == 1:
                values[key] = listed[0]
        super().__init__(values, prefix)
        self.tensors = header.tensors
        # Layers that predict further tokens come last. They are not used.
        self.depth = self.layers("block_count", 0) - self.count("nextn_predict_layers", 0)
        if self.depth < 1:
            self.fail("nextn_predict_layers", "leaves no other layers")

    def has_tensor(self, pattern: str) -> bool:
        return bool(matching(self.tensors, pattern))

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """An integer or a flag for each layer, from a list or from one value for them all."""
        if not isinstance(self.get(key), list):
            return [self.count(key, default)] * self.depth
        if len(listed := self.numbers(key, [])) < self.depth:
            self.fail(key, f"must list {self.depth} layers")
        return listed[: self.depth]

    def expect(self, key: str, value: Any) -> None:
        """The key may be absent, but cannot have another value."""
        if self.get(key, value) != value:
            self.fail(key, f"is not supported: it must be {value}")

    def refuse_ignored(self, model_type: str) -> None:
        for key in self.unread():
            if key in _NEUTRAL and self.get(key) not in _NEUTRAL[key]:
                self.fail(key, f"is not supported for {model_type} models")
