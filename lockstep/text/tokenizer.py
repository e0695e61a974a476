"""Text to token ids and back, the same way for every vocabulary format."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.support.errors import CheckpointError
from lockstep.text.chat.conversation import Chat
from lockstep.text.chat.extra import from_transformers
from lockstep.text.chat.reading import Dialect
from lockstep.text.chat.template import ChatTemplate, find_templates
from lockstep.text.vocabularies import choose_vocabulary_files, load_vocabulary
from lockstep.text.vocabularies.base import TokenizerSettings, Vocabulary

Conversation = Chat | Sequence[Mapping[str, Any]]


class Tokenizer:
    """A checkpoint's vocabulary and chat template. It is `engine.tokenizer`, and threads can share it."""

    def __init__(self, vocabulary: Vocabulary, templates: Mapping[str, str], response_template: Any = None) -> None:
        self._vocabulary, self._response_template = vocabulary, response_template
        self._templates = {name: ChatTemplate(source, vocabulary.roles) for name, source in templates.items()}
        self._dialects: dict[ChatTemplate, Dialect] = {}
        self._bytes: dict[tuple[int, bool], bytes] = {}
        self.vocab_size = vocabulary.size
        # `encode` puts these special tokens before and after a text.
        self.prefix, self.suffix = tuple(vocabulary.prefix), tuple(vocabulary.suffix)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = self._vocabulary.encode(_checked(text), first=True)
        return [*self.prefix, *ids, *self.suffix] if add_special_tokens else ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode as `encode` does, except that a text which spells out its BOS does not get a second one."""
        return [*self._encode_open_ended(_checked(text)), *self.suffix]

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows other tokens: no special token and no space is put before it."""
        return self._vocabulary.encode(_checked(text), first=False)

    def apply_chat_template(self, messages: Conversation, tokenize: bool = True) -> str | list[int]:
        """A conversation up to the start of the reply, as ids or as text. The name is that of transformers."""
        return self.encode_chat(messages) if tokenize else self.render_chat(messages)

    def encode_chat(self, messages: Conversation) -> list[int]:
        """Encode a conversation up to the start of the reply. The template writes all the special tokens."""
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def render_chat(self, messages: Conversation) -> str:
        chat = messages if isinstance(messages, Chat) else Chat(messages)
        return self._template_for(chat).render(chat)

    def require_reply_parser(self) -> None:
        """Import what `Completion.message` needs, or raise now the error that it would raise."""
        from_transformers("chat_parsing", "a parsed reply")

    def dialect_for(self, chat: Chat) -> Dialect:
        if (template := self._template_for(chat)) not in self._dialects:
            self._dialects[template] = Dialect(template.source, self._vocabulary, self._response_template)
        return self._dialects[template]

    def _template_for(self, chat: Chat) -> ChatTemplate:
        name = "tool_use" if chat.tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ValueError("this model has no chat template: pass the prompt as text instead of messages")
        return self._templates[name]

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Encode the joined text, and split it where it stops agreeing with the context's own encoding.

        The second part covers the whole continuation, and with it the end of the context if a token
        straddles the two: "my comp" + "uter" is split as "my" + " computer". The first part may be empty.
        """
        alone = self._encode_open_ended(_checked(context))
        joined = self._encode_open_ended(context + _checked(continuation))
        differences = (index for index, (own, shared) in enumerate(zip(alone, joined, strict=False)) if own != shared)
        split = next(differences, len(alone))
        return joined[:split], joined[split:]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`. Those beyond the vocabulary give nothing, and bytes that are not UTF-8 give U+FFFD."""
        shown = filter(self.is_text if skip_special_tokens else self._exists, map(int, ids))
        data = b"".join(self.token_bytes(token_id, first=index == 0) for index, token_id in enumerate(shown))
        return data.decode(errors="replace")

    def token_bytes(self, token_id: int, first: bool = False) -> bytes:
        """What a token adds in the middle of a text or, with `first`, at its start."""
        if not self._exists(token_id):
            return b""
        if (token_id, first) not in self._bytes:
            self._bytes[token_id, first] = self._vocabulary.token_bytes(token_id, first=first)
        return self._bytes[token_id, first]

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.token_id(token)

    @property
    def bos_token_id(self) -> int | None:
        return self._role_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        """The tokenizer's own end token. A model may have others too, and `stats()["eos_token_ids"]` has them all."""
        return self._role_id("eos_token")

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The token of each role that has one, such as "bos_token" or "pad_token"."""
        return dict(self._vocabulary.roles)

    @property
    def all_special_ids(self) -> list[int]:
        return sorted(self._vocabulary.special)

    def is_text(self, token_id: int) -> bool:
        """Whether a token is in the vocabulary and not special."""
        return self._exists(token_id) and token_id not in self._vocabulary.special

    def _role_id(self, role: str) -> int | None:
        """The id of the tokenizer's "bos_token", "eos_token" or the like."""
        token = self._vocabulary.roles.get(role)
        return None if token is None else self.token_id(token)

    def _exists(self, token_id: int) -> bool:
        return 0 <= token_id < self.vocab_size

    def _encode_open_ended(self, text: str) -> list[int]:
        """Encode text that will be continued. It gets no suffix, and the prefix unless it spells that out."""
        ids = self._vocabulary.encode(text, first=True)
        return ids if tuple(ids[: len(self.prefix)]) == self.prefix else [*self.prefix, *ids]


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"text is not valid Unicode: character {error.start} is a lone surrogate") from None
    return text


def load_tokenizer(folder: Path, model_config: Mapping[str, Any]) -> Tokenizer | None:
    """The tokenizer in a checkpoint's folder, if it has one."""
    files = choose_vocabulary_files(lambda name: (folder / name).exists())
    if not files:
        return None
    settings = TokenizerSettings.read(folder, model_config)
    vocabulary = load_vocabulary([folder / name for name in files], settings)
    templates = find_templates(folder, settings.options)
    if re.search("[\ud800-\udfff]", "".join(templates.values())):
        raise CheckpointError(f"{folder}: chat_template is not valid Unicode, since it has a lone surrogate")
    return Tokenizer(vocabulary, templates, settings.options.get("response_template"))


def load_gguf_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer | None:
    """The tokenizer in a GGUF file, if it has one. `metadata` maps the file's keys to plain Python values."""
    if metadata.get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
        return None
    from lockstep.text.vocabularies.gguf.vocabulary import GgufVocabulary

    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    for key in keys.values():
        if not isinstance(metadata.get(key), str | None):
            raise CheckpointError(f"the GGUF file's tokenizer is damaged: {key} must be a string")
    return Tokenizer(GgufVocabulary(metadata), {name: metadata[key] for name, key in keys.items() if metadata.get(key)})
