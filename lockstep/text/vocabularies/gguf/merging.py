"""Encoders for the vocabularies that list their merges. The tokenizers library runs them."""

import re
import warnings

import tokenizers
from tokenizers import pre_tokenizers

from lockstep.text.vocabularies.gguf.splitting import SPLITTINGS
from lockstep.text.vocabularies.gguf.table import TokenTable
from lockstep.text.vocabularies.pipeline import bytes_of, encode_with


class ByteLevelEncoder:
    """This is GPT-2's kind, which spells each byte as one character."""

    adds_space = False

    def __init__(self, table: TokenTable) -> None:
        name = table.choice("pre", SPLITTINGS, "default")
        if name == "default":
            warnings.warn(
                "This GGUF file does not say how its tokenizer splits words, so some tokens may not be those that the "
                "model was trained on. Pass the original model as the `tokenizer` option to avoid that",
                stacklevel=2,
            )
        splitting = SPLITTINGS[name]
        self.adds_bos = table.flag("add_bos_token", splitting.adds_bos)
        self._size = len(table.tokens)
        # A byte without a token is dropped. It has a spare id until then, so that its neighbours do not merge.
        lacking = [letter for letter in pre_tokenizers.ByteLevel.alphabet() if letter not in table.ids]
        ids = table.ids | {letter: self._size + number for number, letter in enumerate(lacking)}
        model = tokenizers.models.BPE(ids, _read_merges(table), ignore_merges=splitting.whole_words)
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._pipeline = tokenizers.Tokenizer(model)
        self._pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])

    def encode(self, text: str) -> list[int]:
        return [token_id for token_id in encode_with(self._pipeline, text) if token_id < self._size]

    def token_bytes(self, token: str) -> bytes:
        return bytes_of(token)


class LineEncoder:
    """This is Gemma 4's kind, which merges the characters of a whole line and spells a space as "▁"."""

    adds_space = False
    adds_bos = True  # llama.cpp overrules a file that says otherwise.

    def __init__(self, table: TokenTable) -> None:
        self._ids = table.ids
        self._pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(table.ids, _read_merges(table), byte_fallback=True))

    def encode(self, text: str) -> list[int]:
        ids = []
        for part in re.findall(r"\n+|[^\n]+", text.replace(" ", "▁")):
            is_one_token = part.startswith("\n") and part in self._ids
            ids += [self._ids[part]] if is_one_token else encode_with(self._pipeline, part)
        return ids

    def token_bytes(self, token: str) -> bytes:
        return token.replace("▁", " ").encode()


def _read_merges(table: TokenTable) -> list[tuple[str, str]]:
    """The pairs in order of rank. llama.cpp opens files whose merges name absent tokens, so those are just skipped."""
    pairs, ids = [], table.ids
    for merge in dict.fromkeys(table.strings("merges")):
        if (space := merge.find(" ", 1)) < 0:
            table.fail("merges", f"holds {merge[:40]!r}, which is not two tokens with a space between them")
        left, right = merge[:space], merge[space + 1 :]
        if left in ids and right in ids and left + right in ids:
            pairs.append((left, right))
    return pairs
