"""A file's rope settings, in the spelling of transformers' `rope_parameters`."""

import math
import warnings
from typing import Any

from lockstep.models.checkpoint.gguf.ggml import FLOAT_TYPES
from lockstep.models.checkpoint.gguf.hyperparameters import Hyperparameters
from lockstep.support.errors import CheckpointError

_TYPE, _ORIGINAL_LENGTH = "rope.scaling.type", "rope.scaling.original_context_length"
_STANDING_STILL = 1e29  # A frequency is divided by more than this if its channels are not to turn.


def rope_parameters(file: Hyperparameters, head_dim: int, *, truncates: bool = True) -> dict[str, Any]:
    """The settings of the layers that have no window. `truncates` is the family's default for that option of YaRN."""
    kind = file.choice(_TYPE, "linear", ("none", "linear", "yarn", "longrope"))
    factor = file.number_or_zero("rope.scaling.factor", file.get("rope.scale_linear")) or 1.0
    factor = 1.0 if kind == "none" else factor
    parameters: dict[str, Any] = {"rope_theta": file.number("rope.freq_base", 1e4)}
    if (channels := file.size("rope.dimension_count", head_dim)) != head_dim:
        parameters["partial_rotary_factor"] = channels / head_dim
    if file.has_tensor("rope_f*"):
        if kind == "yarn" or factor != 1:
            file.fail(_TYPE, "cannot be combined with a tensor of rope factors")
        return parameters | (_fixed_factors(file) if file.has_tensor("rope_freqs.weight") else _longrope(file))
    if kind == "longrope":
        file.fail(_TYPE, "needs the tensors rope_factors_short and rope_factors_long")
    if kind == "yarn":
        return parameters | _yarn(file, factor, truncates)
    return parameters | ({} if factor == 1 else {"rope_type": "linear", "factor": factor})


def _fixed_factors(file: Hyperparameters) -> dict[str, Any]:
    """Llama 3 and Gemma 4 have recipes that divide each frequency by a factor, and a file keeps only the factors."""
    factors = _factors(file, "rope_freqs")
    turning = factors.count(1)
    if 0 < turning < len(factors) and min(factors[turning:]) > _STANDING_STILL:
        return {"rope_type": "proportional", "partial_rotary_factor": turning / len(factors)}
    # LongRoPE takes any factors, and does nothing else if the model was never stretched.
    return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}


def _longrope(file: Hyperparameters) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": _factors(file, "rope_factors_short"),
        "long_factor": _factors(file, "rope_factors_long"),
        "original_max_position_embeddings": file.length(_ORIGINAL_LENGTH, file.length("context_length")),
        "attention_factor": file.number("rope.scaling.attn_factor", 1.0),
    }


def _factors(file: Hyperparameters, name: str) -> list[float]:
    if (
        (tensor := file.tensors.get(f"{name}.weight")) is None
        or len(tensor.shape) != 1
        or tensor.type not in FLOAT_TYPES
    ):
        raise CheckpointError(f"there is no vector of floats {name}.weight")
    return tensor.read().tolist()


def _yarn(file: Hyperparameters, factor: float, truncates: bool) -> dict[str, Any]:
    damping = file.number_or_zero("rope.scaling.yarn_log_multiplier", None)
    _check_sharpening(file, factor, damping)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": file.length(_ORIGINAL_LENGTH, file.length("context_length")),
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": file.flag("rope.scaling.yarn_truncate", truncates),
        "mscale": 1.0,
        "mscale_all_dim": damping,
    }


def _check_sharpening(file: Hyperparameters, factor: float, damping: float) -> None:
    """The converter writes two options under one key: one that transformers obeys, and one that it ignores."""
    growth, key = 0.1 * math.log(max(factor, 1)), "rope.scaling.yarn_attn_factor"
    usual = (1 + growth) / (1 + damping * growth)
    if not math.isclose(stated := file.number(key, usual), usual, rel_tol=1e-3):
        warnings.warn(f"The GGUF file's {key} = {stated} is ignored, as llama.cpp ignores it", stacklevel=2)
