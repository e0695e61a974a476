"""Opens all that the load options name: the model, an adapter, a draft model and a tokenizer."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.engine.api.options import LoadOptions
from lockstep.models.checkpoint.folder import open_adapter, open_checkpoint, open_source
from lockstep.models.checkpoint.peft_folder import PeftFolder
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.checkpoint.tokenizer_sources import open_tokenizer, tokenizer_name, tokenizer_revision
from lockstep.models.config import Architecture
from lockstep.models.inventory import architecture_of
from lockstep.support.errors import CheckpointError
from lockstep.text.tokenizer import Tokenizer, load_tokenizer


class OpenModel(NamedTuple):
    """A model whose settings have been read and checked, but not yet its weights."""

    checkpoint: Checkpoint
    architecture: Architecture


class NamedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    name: str


@dataclass(frozen=True)
class Sources:
    origin: Checkpoint | PeftFolder  # This is what the `model` option names.
    model: OpenModel  # If that is an adapter, this is its base.
    draft: OpenModel | None
    adapter: PeftFolder | None  # It serves the requests that name no adapter.
    given_tokenizer: NamedTokenizer | None

    def read_tokenizer(self) -> NamedTokenizer | None:
        """The tokenizer that was given, or else the adapter's or the model's. A draft model must have its tokens."""
        found, checkpoint = self.given_tokenizer, self.model.checkpoint
        # An adapter's trainer may have added a chat template.
        if not found and isinstance(self.origin, PeftFolder):
            found = _named(load_tokenizer(self.origin.folder, checkpoint.config), self.origin.name)
        found = found or _named(checkpoint.tokenizer(), checkpoint.name)
        if found and self.draft:
            _check_draft_tokens(self.draft.checkpoint, found.tokenizer)
        return found


def open_sources(options: LoadOptions) -> Sources:
    """No weights are read here, so a mistake in an option does not wait for them."""
    origin, checkpoint, adapter = _open_model(options)
    architecture = architecture_of(checkpoint, options.max_seq_len)
    architecture.config.check_length(options.max_seq_len)
    draft, tokenizer = _open_draft(options, architecture), None
    if (source := options.tokenizer) is not None:
        revision = tokenizer_revision(source, origin.name, options.revision)
        tokenizer = NamedTokenizer(open_tokenizer(source, revision, options.token), tokenizer_name(source))
    return Sources(origin, OpenModel(checkpoint, architecture), draft, adapter, tokenizer)


def _named(tokenizer: Tokenizer | None, source: str) -> NamedTokenizer | None:
    return NamedTokenizer(tokenizer, tokenizer_name(source)) if tokenizer else None


def _open_model(options: LoadOptions) -> tuple[Checkpoint | PeftFolder, Checkpoint, PeftFolder | None]:
    """What `model` names, the checkpoint that has the weights, and the adapter for requests that name none."""
    origin = open_source(options.model, options.revision, options.token, options.gguf_file)
    if not isinstance(origin, PeftFolder):
        return origin, origin, None if options.lora is None else open_adapter(options.lora, token=options.token)
    if options.lora is not None:
        raise ValueError(f"{origin.name} is itself an adapter, so it cannot be the base of the one that lora names")
    try:
        return origin, open_checkpoint(*origin.base(), options.token), origin
    except CheckpointError as error:
        raise origin.refusal(f"{error}. Pass its base as the model, and this as lora") from None


def _open_draft(options: LoadOptions, target: Architecture) -> OpenModel | None:
    if options.draft is None or options.draft == "ngram":
        return None
    checkpoint = open_checkpoint(options.draft, token=options.token)  # The other options are the model's alone.
    architecture = architecture_of(checkpoint, options.max_seq_len)
    if architecture.config.prefix_lm or target.config.prefix_lm:
        raise ValueError('a GLM takes only draft="ngram"')
    return OpenModel(checkpoint, architecture)


def _check_draft_tokens(draft: Checkpoint, tokenizer: Tokenizer) -> None:
    """Only the ids that both have are compared, since either may have added tokens that the other lacks."""
    try:
        own = draft.tokenizer()
    except CheckpointError as error:  # Only this check needs the draft's tokenizer.
        warnings.warn(f"The draft model's tokens cannot be compared with the model's: {error}", stacklevel=2)
        return
    if own is None:
        return
    shared = range(0, min(own.vocab_size, tokenizer.vocab_size), 97)
    if any(own.token_bytes(token) != tokenizer.token_bytes(token) for token in shared):
        raise ValueError("the draft model's vocabulary has other tokens than the model's")
