"""The tokens that are cut out of a text whole, before an encoder sees the rest."""

import re
from collections import defaultdict
from collections.abc import Iterator

from lockstep.text.vocabularies.gguf.table import TokenTable, TokenType

# Converters have often given these the wrong type, so llama.cpp knows them by their spelling.
_END_MARKERS = (
    "<end_of_turn>", "<eos>", "<turn|>", "<|call|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>",
    "<|eot_id|>", "<|im_end|>", "<|return|>", "<｜end▁of▁sentence｜>",
)  # fmt: skip
_SPACES = re.compile(r"\s*", re.ASCII)


class AddedTokens:
    """Control tokens, which are `special`, and user-defined ones, which are text."""

    def __init__(self, table: TokenTable) -> None:
        types = {token: table.types[token_id] for token, token_id in table.ids.items()}
        special = {token for token, kind in types.items() if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
        special.update(token for token in _END_MARKERS if token in types)
        added = special | {token for token, kind in types.items() if kind == TokenType.USER_DEFINED}
        if "</s>" in types and "<|tool_response>" not in types:  # Only in Gemma 4 does llama.cpp take it for HTML.
            added.add("</s>")
        self.ids = {token: table.ids[token] for token in added}
        self.special = frozenset(table.ids[token] for token in special)

        # The format has no key for tokens that swallow the white space after them. llama.cpp goes by the model's name.
        is_phi3 = re.search("phi-?3", table.model_name, re.IGNORECASE)
        self._swallowing = added - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()
        self._lengths = defaultdict[str, set[int]](set)  # The lengths of the tokens that start with each character.
        for token in added:
            self._lengths[token[0]].add(len(token))

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the added tokens in a text, and the stretches of plain text between them."""
        done = 0
        for start, token in self._choose(text):
            if start > done:
                yield text[done:start]
            yield self.ids[token]
            done = self._end(text, start, token)
        if done < len(text):
            yield text[done:]

    def _choose(self, text: str) -> list[tuple[int, str]]:
        """Where each token starts. Of two that overlap the longer one wins, and then the earlier one."""
        found = {
            (start, token)
            for start, character in enumerate(text)
            for length in self._lengths.get(character, ())
            if (token := text[start : start + length]) in self.ids
        }
        chosen, taken = [], bytearray(len(text))
        for start, token in sorted(found, key=lambda match: (-len(match[1].encode()), match[0])):
            if not any(taken[start : start + len(token)]):
                end = self._end(text, start, token)
                taken[start:end] = b"\1" * (end - start)
                chosen.append((start, token))
        return sorted(chosen)

    def _end(self, text: str, start: int, token: str) -> int:
        end = start + len(token)
        return spaces.end() if token in self._swallowing and (spaces := _SPACES.match(text, end)) else end
