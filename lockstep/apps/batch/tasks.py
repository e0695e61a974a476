"""What is done with each row. A task holds settings only, so that it can be sent to another process."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from lockstep import BeamSearch, Chat, Completion, Engine, SamplingParams, Score
from lockstep.apps.batch.columns import PROMPT_FLAG, Columns, missing
from lockstep.apps.batch.json_rows import parse_json
from lockstep.apps.batch.records import GENERATION_KEYS, SCORING_KEYS, choice_fields, generation_fields
from lockstep.apps.batch.rows import Fields, Row

_ROW_FAULTS = ValueError, TypeError, FloatingPointError
# A row may bring these fields of `Chat`.
_CHAT_KEYS = "tools", "tool_choice", "chat_template_kwargs", "continue_final_message", "restore_calls"
# Other programs read these settings from a row's own keys. Each is mapped to what sets it here.
_UNREAD_KEYS = {"system": 'put it in "messages", or pass --system'}
_UNREAD_BY_GENERATE = {
    **dict.fromkeys(SamplingParams.__dataclass_fields__, 'put it in the row\'s "sampling_params"'),
    **dict.fromkeys(["max_new_tokens", "max_completion_tokens"], 'put "max_tokens" in the row\'s "sampling_params"'),
    "n": "pass -n",
}
_UNREAD_BY_SCORE = {"temperature": "pass --temperature", "dola_layers": "pass --dola-layers"}


class Pending(NamedTuple):
    """A row that has been started."""

    futures: Sequence[Future[Any]]
    fields: Callable[[], Fields]  # It waits for the futures.

    def result(self) -> Fields:
        """Return the result's fields, or "error" if the row is at fault."""
        try:
            return self.fields()
        except _ROW_FAULTS as error:
            return {"error": str(error)}


def row_seed(seed: int, number: int) -> int:
    """Hash the two, so that no row of one seed repeats a row of another."""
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
    prompt_column: str | None = None

    @property
    def columns(self) -> Columns:
        raise NotImplementedError

    @property
    def _unread(self) -> Mapping[str, str]:
        raise NotImplementedError

    def ignored_settings(self, keys: Iterable[str]) -> list[str]:
        """Return a warning for each of a row's keys that looks like a setting, but is only repeated."""
        return [
            f'"{key}" is only repeated in the result, and sets nothing: {self._unread[key.lower()]}'
            for key in keys
            if key.lower() in self._unread and key not in self.columns.names
        ]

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

    def _row_prompt(self, fields: Fields) -> Any:
        name, prompt = _one_of(fields, self.columns.prompts)
        if name == "messages" and not _is_list_of(prompt, Mapping):
            raise TypeError('"messages" must be a list of objects with a role and a content')
        if not isinstance(prompt, str | list):
            raise TypeError(f'"{name}" must be a string or a list of token ids, not {type(prompt).__name__}')
        return self.prompt(prompt, **{key: fields[key] for key in _CHAT_KEYS if fields.get(key) is not None})

    def prompt(self, prompt: Any, **own_settings: Any) -> Any:
        """Return what the engine is given for a text, token ids or messages. `own_settings` are fields of `Chat`."""
        if isinstance(prompt, str) and self.chats:
            prompt = [{"role": "user", "content": prompt}]
        if self.system is not None and _is_list_of(prompt, Mapping) and prompt[0].get("role") != "system":
            prompt = [{"role": "system", "content": self.system}, *prompt]
        if not _is_list_of(prompt, Mapping):
            return prompt
        if self.reply_start is not None:
            prompt = [*prompt, {"role": "assistant", "content": self.reply_start}]
        settings = {**self.chat_settings, **own_settings}
        if isinstance(settings.get("tools"), str):  # Data sets keep them so, since schemas differ in their keys.
            settings["tools"] = _read_tools(settings["tools"])
        return Chat(prompt, **settings, free_reasoning=self.parses)

    @property
    def chats(self) -> bool:
        return self.chat or self.system is not None or self.parses or bool(self.chat_settings)

    def check_chat(self, engine: Engine) -> None:
        if self.chats:
            engine.encode(self.prompt(".", tool_choice="auto"))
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
    def columns(self) -> Columns:
        prompts = [self.prompt_column] if self.prompt_column else ["prompt", "messages"]
        settings = ["seed", "sampling_params", *_CHAT_KEYS]
        return Columns({PROMPT_FLAG: prompts}, settings, [*{"messages"}.intersection(prompts), *settings])

    @property
    def _unread(self) -> Mapping[str, str]:
        return _UNREAD_KEYS | _UNREAD_BY_GENERATE

    @property
    def streams(self) -> bool:
        """True if there is one completion, which is known token by token."""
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
        futures = self._futures(engine, self._row_prompt(row.fields), self._params(row))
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
    continuation_column: str | None = None
    choices_columns: Sequence[str] = ()  # A single column holds a list of choices, and several hold one choice each.

    def __post_init__(self) -> None:
        if self.continuation_column and self.choices_columns:
            raise ValueError("give --continuation-column or --choices-column, not both")

    @property
    def columns(self) -> Columns:
        prompts = [self.prompt_column] if self.prompt_column else ["prompt", "context", "messages"]
        needed, lists = {PROMPT_FLAG: prompts}, [*{"messages"}.intersection(prompts)]
        if self.continuation_column:
            needed["--continuation-column"] = [self.continuation_column]
        elif self.choices_columns:
            needed |= {f"--choices-column, in place of {name}": [name] for name in self.choices_columns}
            lists += self.choices_columns if len(self.choices_columns) == 1 else []
        else:
            needed["--continuation-column or --choices-column"] = ["continuation", "choices"]
            lists.append("choices")
        return Columns(needed, _CHAT_KEYS, [*lists, *_CHAT_KEYS])

    @property
    def _unread(self) -> Mapping[str, str]:
        return _UNREAD_KEYS | _UNREAD_BY_SCORE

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
        context, (is_single, value) = self._row_prompt(row.fields), self._answer(row.fields)
        if is_single:
            future = self.scores(engine, context, [value])
            return Pending([future], lambda: asdict(future.result()[0]))
        if not _is_list_of(value, str | list):
            raise TypeError('"choices" must be a list of one or more strings')
        future = self.scores(engine, context, value)
        return Pending([future], lambda: choice_fields(future.result()))

    def _answer(self, fields: Fields) -> tuple[bool, Any]:
        """Return True and the row's continuation, or False and its choices."""
        if self.choices_columns:
            cells = [_one_of(fields, [name])[1] for name in self.choices_columns]
            return False, cells if len(cells) > 1 else cells[0]
        names = [self.continuation_column] if self.continuation_column else ["continuation", "choices"]
        name, value = _one_of(fields, names)
        return name == names[0], value


def _read_tools(text: str) -> Any:
    try:
        return parse_json(text or "null")
    except ValueError as error:
        raise ValueError(f'"tools" must be a list of tools, or one as JSON: {error}') from None


def _one_of(fields: Fields, names: Sequence[str]) -> tuple[str, Any]:
    given = [name for name in names if fields.get(name) is not None]
    if not given:
        empty = [name for name in names if name in fields]
        raise ValueError(f'"{empty[0]}" is empty' if empty else missing(names, fields))
    if len(given) > 1:
        raise ValueError(f'give "{given[0]}" or "{given[1]}", not both')
    return given[0], fields[given[0]]


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
