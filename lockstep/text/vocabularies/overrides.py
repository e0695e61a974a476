"""Where transformers does not run a `tokenizer.json` as it is written, so neither does Lockstep."""

import json

import tokenizers
from tokenizers import decoders, pre_tokenizers

from lockstep.text.vocabularies.base import TokenizerSettings

_RUN_AS_WRITTEN = ("mistral", "phi3")  # transformers pays no heed to these families' tokenizer_class.


def follow_transformers(pipeline: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    if settings.model_type in _RUN_AS_WRITTEN:
        return
    if settings.class_name == "LlamaTokenizer" and getattr(pipeline.model, "byte_fallback", False):
        _space_only_the_start(pipeline, settings)
    elif settings.class_name == "GPT2Tokenizer" and _steps(pipeline.pre_tokenizer) == ["Digits", "ByteLevel"]:
        # SmolLM's file first splits at digits, which changes the tokens of white space before a number.
        pipeline.pre_tokenizer = pipeline.pre_tokenizer[1]


def _space_only_the_start(pipeline: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    """Llama 2's file would add a space before a leading space too, and after every special token."""
    spaced = settings.options.get("add_prefix_space") is not False
    scheme = "always" if settings.options.get("legacy") else "first"
    pipeline.normalizer = None
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme if spaced else "never", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pipeline.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if spaced else steps)


def _steps(pre_tokenizer: pre_tokenizers.PreTokenizer | None) -> list[str]:
    if not isinstance(pre_tokenizer, pre_tokenizers.Sequence):
        return []
    return [step["type"] for step in json.loads(pre_tokenizer.__getstate__())["pretokenizers"]]
