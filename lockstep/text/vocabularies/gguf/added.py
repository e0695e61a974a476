"""The tokens that are cut out of a text whole, before an encoder sees the rest."""

import re
from collections.abc import Iterator

from lockstep.text.vocabularies.gguf.table import TokenTable, TokenType

# These end a reply. A file names few of them and may give them the wrong type, so llama.cpp goes by their spelling.
END_TOKENS = {
    "<end_of_turn>", "<eos>", "<turn|>", "<|call|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>",
    "<|eot_id|>", "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
}  # fmt: skip


class AddedTokens:
    """Control tokens, which are `special`, and user-defined ones, which are text."""

    def __init__(self, table: TokenTable) -> None:
        types = {token: table.types[token_id] for token, token_id in table.ids.items()}
        special = {token for token, kind in types.items() if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
        special |= types.keys() & END_TOKENS
        added = special | {token for token, kind in types.items() if kind == TokenType.USER_DEFINED}
        # llama.cpp also cuts out an ordinary "</s>", such as Qwen's, except in Gemma 4's vocabulary.
        if "</s>" in types and "<|tool_response>" not in types:
            added.add("</s>")
        self.ids = {token: table.ids[token] for token in added}
        self.special = frozenset(table.ids[token] for token in special)

        # The format has no key for tokens that swallow the white space after them. llama.cpp goes by the model's name.
        is_phi3 = re.search("phi-?3", table.model_name, re.IGNORECASE)
        self._swallowing = added - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()
        # This is the length of the longest token that starts with each character.
        self._longest = {token[0]: len(token) for token in sorted(added, key=len)}

    def split(self, text: str) -> list[str | int]:
        """The ids of the added tokens in a text, and the plain text between them. Longer tokens are cut out first."""
        parts: list[str | int] = [text] if text else []
        for token in sorted(self._occurring(text), key=lambda token: (-len(token.encode()), token)):
            parts = list(self._cut(parts, token))
        return parts

    def _occurring(self, text: str) -> set[str]:
        """A vocabulary can have thousands of added tokens, which is too many to search for one by one."""
        longest = self._longest
        windows = {text[start : start + longest[letter]] for start, letter in enumerate(text) if letter in longest}
        return self.ids.keys() & (window[:end] for window in windows for end in range(1, len(window) + 1))

    def _cut(self, parts: list[str | int], token: str) -> Iterator[str | int]:
        pattern = re.compile(re.escape(token) + (r"\s*" if token in self._swallowing else ""), re.ASCII)
        for part in parts:
            if isinstance(part, int) or token not in part:
                yield part
                continue
            for number, plain in enumerate(pattern.split(part)):
                if number > 0:
                    yield self.ids[token]
                if plain:
                    yield plain
