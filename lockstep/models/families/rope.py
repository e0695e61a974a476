"""Rotary frequencies from every spelling of a config's rope settings.

They are computed in float32, as they were when the models were trained: at position 100,000 the last bit
of a frequency is already a visible angle. Tensors meet only + - * and /, which every CPU rounds alike.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.models.config import Rope
from lockstep.models.families.settings import Settings, is_positive
from lockstep.support.exact import log, power


class ScaledRope(NamedTuple):
    rope: Rope
    max_positions: int  # The frequencies hold for this many positions.


class _Unscaled(NamedTuple):
    periods: Tensor  # These are the reciprocals of the frequencies, one for each pair of channels.
    theta: float
    original_length: int  # The model was trained on this length before it was stretched.
    length: int
    share: float  # This share of the channels turns.


def rope_parameters(
    settings: Settings, layer_type: str = "full_attention", theta: float = 1e4, default: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Gather the settings of one kind of layer into the newest spelling, that of `rope_parameters`."""
    newer = settings.section("rope_parameters")
    parameters = settings.section("rope_scaling") or newer or default or {}
    if any(isinstance(value, dict) for value in parameters.values()):
        parameters = Settings(parameters, "rope_parameters.").section(layer_type)
    return {"rope_theta": settings.number("rope_theta", theta)} | parameters


def read_rope(
    settings: Settings, parameters: dict[str, Any], head_dim: int, length: int, *, partial: bool = False
) -> ScaledRope:
    """Compute the frequencies. `partial` says that the family may rotate only part of each head."""
    options = Settings(parameters, "rope option ", settings.max_seq_len)
    kind = options.choice("rope_type" if options.get("rope_type") else "type", "default", _KINDS)
    share = options.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1.0))
    channels = head_dim if kind == "proportional" else int(head_dim * share)
    if share > 1 or (channels < head_dim and not partial):
        options.fail("partial_rotary_factor", "is not supported for this family")
    if channels % 2 or not channels:
        settings.fail("head_dim", f"gives {channels} rotary channels, which cannot be paired")

    theta = options.number("rope_theta")
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    rounded_theta = exponents.new_tensor(theta).item()
    periods = exponents.new_tensor([power(rounded_theta, exponent) for exponent in exponents.tolist()])
    original = "original_max_position_embeddings"
    original_length = settings.length(original, options.length(original, length))
    scaled = _KINDS[kind](options, _Unscaled(periods, theta, original_length, length, share))

    # Multimodal rope gives sections of the channels positions of their own, which are all equal in a text.
    options.accept("type", "finetuned", "max_position_embeddings", "mrope_section", "mrope_interleaved")
    for key in options.unread():
        options.fail(key, f"is not supported for {kind} rope")
    return scaled


def _scaled(frequencies: Tensor, max_positions: int, scale: float = 1.0, stretches: bool = False) -> ScaledRope:
    return ScaledRope(Rope(tuple(frequencies.tolist()), scale, stretches), max_positions)


def _default(options: Settings, base: _Unscaled) -> ScaledRope:
    if options.number("factor", 1) != 1:
        options.fail("factor", "needs a rope_type that scales")
    return _scaled(1 / base.periods, base.length)


def _linear(options: Settings, base: _Unscaled) -> ScaledRope:
    return _scaled(1 / base.periods / options.number("factor"), base.length)


def _proportional(options: Settings, base: _Unscaled) -> ScaledRope:
    """Of the frequencies of a whole head, keep the fastest. The other channels stand still."""
    frequencies = 1 / base.periods / options.number("factor", 1)
    frequencies[int(base.share * len(frequencies)) :] = 0
    return _scaled(frequencies, base.length)


def _dynamic(options: Settings, base: _Unscaled) -> ScaledRope:
    """Leave the frequencies unscaled up to the configured length. Past it, each token would change every key."""
    options.accept("factor")
    return _scaled(1 / base.periods, base.length)


def _llama3(options: Settings, base: _Unscaled) -> ScaledRope:
    """Slow down the channels that turned only a few times over the original length."""
    factor = options.number("factor")
    few, many = options.number("low_freq_factor"), options.number("high_freq_factor")
    if many < few:
        options.fail("high_freq_factor", "must not be below low_freq_factor")
    frequencies = 1 / base.periods
    turns = base.original_length / (2 * math.pi / frequencies)
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return _scaled((1 - kept) * frequencies / factor + kept * frequencies, base.length)


def _yarn(options: Settings, base: _Unscaled) -> ScaledRope:
    """YaRN (Peng et al. 2023): a ramp over the channels from unscaled to linear, and sharper attention."""
    factor = options.number("factor", base.length / base.original_length)
    pairs = len(base.periods)
    if base.theta <= 1:
        options.fail("rope_theta", "must be above 1")

    def pair_that_turns(times: float) -> float:
        return pairs * log(base.original_length / (2 * math.pi * times)) / log(base.theta)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(factor, 1))

    first, last = (
        pair_that_turns(options.number("beta_fast", 32)),
        pair_that_turns(options.number("beta_slow", 1)),
    )
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (torch.arange(pairs).to(base.periods) - first) / (last - first or 0.001)
    kept = 1 - ramp.clamp(0, 1)
    frequencies = 1 / (factor * base.periods) * (1 - kept) + 1 / base.periods * kept

    scale = sharpening(1)
    if all([options.get("mscale"), options.get("mscale_all_dim")]):
        scale = sharpening(options.number("mscale")) / sharpening(options.number("mscale_all_dim"))
    if options.number("attn_factor", 1) != 1:
        warnings.warn(
            "config.json: the rope option attn_factor is ignored, as transformers ignores it. "
            "To change the scale of YaRN, set attention_factor",
            stacklevel=2,
        )
    if options.number("extrapolation_factor", 1) != 1:
        options.fail("extrapolation_factor", "must be 1")
    # Model cards tell users to add YaRN to a config and leave its length alone.
    length = max(base.length, int(factor * base.original_length))
    return _scaled(frequencies, length, options.number("attention_factor", scale))


def _longrope(options: Settings, base: _Unscaled) -> ScaledRope:
    """One set of factors serves throughout, since a change would spoil every cached key.

    The long ones are a little worse on short texts, so they serve only if a longer sequence is asked for.
    """
    options.accept("short_factor", "long_factor")
    is_long = (options.max_seq_len or 0) > base.original_length
    factors = options.get(key := "long_factor" if is_long else "short_factor")
    if not isinstance(factors, list) or len(factors) != len(base.periods) or not all(map(is_positive, factors)):
        options.fail(key, f"must be {len(base.periods)} positive numbers")
    stretch = options.number("factor", base.length / base.original_length)
    scale = math.sqrt(1 + log(max(stretch, 1)) / log(max(base.original_length, 2)))
    frequencies = 1 / (base.periods.new_tensor(factors) * base.periods)
    length = base.length if is_long else min(base.length, base.original_length)
    return _scaled(frequencies, length, options.number("attention_factor", scale), stretches=length < base.length)


_KINDS: dict[str, Callable[[Settings, _Unscaled], ScaledRope]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
