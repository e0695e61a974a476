"""Reads `quantization_config`, which means the same in every family. FP8 is accepted, and MXFP4 for gpt-oss."""

from typing import Any

from lockstep.models.families.settings import Settings

Tile = tuple[int, int]  # The rows and the columns of the part of a matrix that shares one scale.

_KEY = "quantization_config"
_USUAL_TILE = 128, 128
_ADVICE = 'Lockstep reads FP8, and the MXFP4 of gpt-oss. Load the original model with weights="int8" or "int4" instead'


def read_quantization(config: dict[str, Any]) -> list[Tile]:
    """The tiles that the config declares for its FP8 matrices. A method that Lockstep cannot read is an error."""
    settings, tiles = Settings(config), []
    for level in settings, settings.subsection("text_config"):
        if level.section(_KEY):
            tiles += _read_method(level.subsection(_KEY), config.get("model_type"))
    return tiles


def _read_method(options: Settings, model_type: object) -> list[Tile]:
    match options.get("quant_method"):
        case "fp8":
            options.choice("expert_dtype", "fp8", ["fp8"])
            return [_read_tile(options, "weight_block_size")]
        case "compressed-tensors":
            return _read_compressed_tensors(options)
        case "modelopt":
            options.choice("quant_algo", "FP8", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"])
            return [_USUAL_TILE]
        case "fbgemm_fp8":
            return []
        case "mxfp4" if model_type == "gpt_oss":
            return []
        case _:
            return options.fail("quant_method", f"is not supported: {_ADVICE}")


def _read_compressed_tensors(options: Settings) -> list[Tile]:
    """This method holds many formats, and each group of modules describes its own."""
    if options.section("transform_config"):
        options.fail("transform_config", "is not supported, since it transforms the activations too")
    if options.section("sparsity_config").get("format", "dense") != "dense":
        options.fail("sparsity_config", "is not supported, unless its format is dense")
    groups, tiles = options.subsection("config_groups"), []
    for name in options.section("config_groups"):
        if not groups.subsection(name).section("weights"):
            continue
        weights = groups.subsection(name).subsection("weights")
        for key, expected, default in ("type", "float", "int"), ("num_bits", 8, 8), ("symmetric", True, True):
            if weights.get(key, default) != expected:
                weights.fail(key, f"is not supported: {_ADVICE}")
        match weights.choice("strategy", "tensor", ["tensor", "channel", "group", "block"]):
            case "block":
                tiles.append(_read_tile(weights, "block_structure"))
            case "group" if weights.get("actorder") in ("group", True):
                weights.fail("actorder", "is not supported, since it scatters a group's columns")
            case "group":
                tiles.append((1, weights.size("group_size")))
    return tiles


def _read_tile(options: Settings, key: str) -> Tile:
    sizes = options.numbers(key, list(_USUAL_TILE))
    if len(sizes) != 2 or min(sizes) < 1:
        options.fail(key, "must be two positive integers")
    return sizes[0], sizes[1]
