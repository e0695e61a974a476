"""What is done with each row. A task holds settings only, so that it can be sent to another process."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from lockstep import BeamSearch, Chat, Completion, Engine, SamplingParams, Score, Stream
from lockstep.apps.batch.records import GENERATION_KEYS, SCORING_KEYS, choice_fields, generation_fields
from lockstep.apps.batch.rows import Fields, Row

_ROW_FAULTS = ValueError, TypeError, FloatingPointError
# A row may bring these fields of `Chat`.
_CHAT_KEYS = "tools", "tool_choice", "chat_template_kwargs", "continue_final_message", "restore_calls"


class Pending(NamedTuple):
    """A row that has been started."""

    futures: Sequence[Future[Any]]
    fields: Callable[[], Fields]  # It waits for the futures.

    def result(self) -> Fields:
        """The result's fields, or "error" if the row is at fault."""
        try:
            return self.fields()
        except _ROW_FAULTS as error:
            return {"error": str(error)}


def row_seed(seed: int, number: int) -> int:
    """Hashed, so that no row of one seed repeats a row of another."""
    digest = hashlib.sha256(f"row {number} of {seed}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 11  # A JSON reader that uses doubles keeps 53 bits exactly.


@dataclass(frozen=True, kw_only=True)
class Task:
    chat: bool = False
    system: str | None = None
    chat_settings: Mapping[str, Any] = field(default_factory=dict)  # These are fields of `Chat`.
    reply_start: str | None = None
    parses: bool = False  # If this is set, results have a "message".
    task_mask: bool = False
    unidirectional: bool = False

    @property
    def result_keys(self) -> frozenset[str]:
        raise NotImplementedError

    def check(self, engine: Engine) -> None:
        """Raise now for settings that would fail every row."""
        raise NotImplementedError

    def start(self, engine: Engine, row: Row) -> Pending:
        """Give a row to the engine, without waiting for it."""
        try:
            if row.fault:
                raise ValueError(row.fault)
            return self._submit(engine, row)
        except _ROW_FAULTS as error:
            return Pending((), partial(dict, error=str(error)))

    def _submit(self, engine: Engine, row: Row) -> Pending:
        raise NotImplementedError

    def prompt(self, fields: Fields, names: Sequence[str] = ("prompt", "messages")) -> Any:
        name, prompt = _one_of(fields, names)
        if name == "messages" and not _is_list_of(prompt, Mapping):
            raise TypeError('"messages" must be a list of objects with a role and a content')
        if not isinstance(prompt, str | list):
            raise TypeError(f'"{name}" must be a string or a list of token ids, not {type(prompt).__name__}')
        if isinstance(prompt, str) and self._chats:
            prompt = [{"role": "user", "content": prompt}]
        if self.system is not None and _is_list_of(prompt, Mapping) and prompt[0].get("role") != "system":
            prompt = [{"role": "system", "content": self.system}, *prompt]
        if not _is_list_of(prompt, Mapping):
            return prompt
        if self.reply_start is not None:
            prompt = [*prompt, {"role": "assistant", "content": self.reply_start}]
        settings = {**self.chat_settings, **{key: fields[key] for key in _CHAT_KEYS if fields.get(key) is not None}}
        if isinstance(settings.get("tools"), str):  # Data sets keep them so, since schemas differ in their keys.
            settings["tools"] = _read_tools(settings["tools"])
        return Chat(prompt, **settings, free_reasoning=self.parses)

    @property
    def _chats(self) -> bool:
        return self.chat or self.system is not None or self.parses or bool(self.chat_settings)

    def check_chat(self, engine: Engine) -> None:
        if self._chats:
            engine.encode(self.prompt({"prompt": ".", "tool_choice": "auto"}))
        if self.parses and engine.tokenizer:
            engine.tokenizer.require_reply_parser()


@dataclass(frozen=True, kw_only=True)
class Generate(Task):
    params: SamplingParams = field(default_factory=SamplingParams)
    n: int = 1
    beams: int | None = None
    length_penalty: float = 1.0
    fill: bool = False

    def __post_init__(self) -> None:
        if self.n != 1 and (self.beams or self._fills):
            raise ValueError("several samples (n) cannot be combined with beams or blank filling")

    @property
    def result_keys(self) -> frozenset[str]:
        return GENERATION_KEYS | {"message"} if self.parses else GENERATION_KEYS

    @property
    def streams(self) -> bool:
        """Whether the one completion is known token by token."""
        return self.n == 1 and not (self.beams or self._fills)

    @property
    def _fills(self) -> bool:
        return self.fill or self.task_mask or self.unidirectional

    def complete(self, engine: Engine, prompt: Any, params: SamplingParams) -> list[Completion]:
        if self._fills:
            return [engine.fill(prompt, params, self._search, self.task_mask, self.unidirectional)]
        return self._gather(self._futures(engine, prompt, params))

    def check(self, engine: Engine) -> None:
        self.check_chat(engine)
        self.complete(engine, [0], replace(self.params, min_tokens=0, max_tokens=0))

    @property
    def _search(self) -> BeamSearch | None:
        return BeamSearch(self.beams, self.length_penalty) if self.beams else None

    def _submit(self, engine: Engine, row: Row) -> Pending:
        futures = self._futures(engine, self.prompt(row.fields), self._params(row))
        return Pending(futures, lambda: generation_fields(self._gather(futures), self.parses))

    def _futures(self, engine: Engine, prompt: Any, params: SamplingParams) -> list[Future[Any]]:
        blank = {"task_mask": self.task_mask, "unidirectional": self.unidirectional}
        if search := self._search:
            return [engine.submit_search(prompt, params, search, **blank)]
        return engine.submit(prompt, params, self.n, **blank)

    def _gather(self, futures: list[Future[Any]]) -> list[Completion]:
        results = [future.result() for future in futures]
        return results[0][: 1 if self._fills else self.beams] if self.beams else results

    def _params(self, row: Row) -> SamplingParams:
        own = row.fields.get("sampling_params") or {}
        if not isinstance(own, Mapping):
            raise TypeError(f'"sampling_params" must be an object, not {type(own).__name__}')
        changes = {name: value for name, value in own.items() if value is not None}
        if unknown := changes.keys() - SamplingParams.__dataclass_fields__.keys():
            raise ValueError(f'"sampling_params" has no field {min(unknown)!r}')
        if isinstance(biases := changes.get("logit_bias"), Mapping):  # JSON keys are strings.
            changes["logit_bias"] = {int(token): bias for token, bias in biases.items()}
        if row.fields.get("seed") is not None:
            changes["seed"] = row.fields["seed"]
        elif self.params.seed is not None:
            changes.setdefault("seed", row_seed(self.params.seed, row.number))
        return replace(self.params, **changes)


@dataclass(frozen=True, kw_only=True)
class Evaluate(Task):
    """Scores a row's "continuation", or each of its "choices"."""

    temperature: float = 1.0
    dola_layers: str | Sequence[int] | None = None
    top_logprobs: int = 0

    @property
    def result_keys(self) -> frozenset[str]:
        return SCORING_KEYS

    def scores(self, engine: Engine, context: Any, choices: Sequence[Any]) -> Future[list[Score]]:
        return engine.submit_choices(
            context, choices, self.temperature, self.dola_layers, self.task_mask, self.unidirectional,
            top_logprobs=self.top_logprobs,
        )  # fmt: skip

    def check(self, engine: Engine) -> None:
        self.check_chat(engine)
        self.scores(engine, [0], [[0]]).result()

    def _submit(self, engine: Engine, row: Row) -> Pending:
        context = self.prompt(row.fields, ("context", "prompt", "messages"))
        name, value = _one_of(row.fields, ("continuation", "choices"))
        if name == "continuation":
            future = self.scores(engine, context, [value])
            return Pending([future], lambda: asdict(future.result()[0]))
        if not _is_list_of(value, str | list):
            raise TypeError('"choices" must be a list of one or more strings')
        future = self.scores(engine, context, value)
        return Pending([future], lambda: choice_fields(future.result()))


def checked(completion: Completion) -> Completion:
    if completion.error is not None:
        raise completion.error
    return completion


def completion_of(stream: Stream) -> Completion:
    """Wait for the stream's end."""
    [last] = deque(stream, maxlen=1)
    assert last.completion is not None
    return checked(last.completion)


def _read_tools(text: str) -> Any:
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        raise ValueError(f'"tools" must be a list of tools, or one as JSON: {error}') from None


def _one_of(fields: Fields, names: Sequence[str]) -> tuple[str, Any]:
    given = [name for name in names if fields.get(name) is not None]
    if len(given) != 1:
        wanted = " or ".join(f'"{name}"' for name in given or names)
        raise ValueError(f"give {wanted}, not both" if given else f"there is no {wanted}")
    return given[0], fields[given[0]]


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
