"""One request to generate: its state, and the moves that every decoding method is made of."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.results import Completion
from lockstep.engine.layout import CAUSAL, Layout
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Feed, Job, Rows, Steps
from lockstep.engine.slots import Slot
from lockstep.engine.tokens import processors
from lockstep.engine.tokens.processors import Processor
from lockstep.engine.tokens.sampler import Choice, Chooser, sampling_for
from lockstep.engine.tokens.stopping import VisibleText
from lockstep.engine.tokens.transcript import Transcript
from lockstep.models.inspection import attention_maps

Method = Callable[["Generation", list[Slot]], Steps[None]]


@dataclass(frozen=True)
class Request:
    """A checked request."""

    prompt: list[int]
    params: SamplingParams
    stop_ids: frozenset[int]
    limit: int  # New tokens: `max_tokens`, or fewer if the cache fills first.
    layout: Layout = CAUSAL
    grammar: Callable[[], Processor] | None = None


def derive_seed(seed: int, number: int) -> int:
    """The seed of sample `number`. Hashing keeps the samples of neighbouring seeds apart."""
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8]) >> 1 if number else seed


class Generation(Job[Completion]):
    def __init__(self, runtime: Runtime, request: Request, seed: int, method: Method, group: object = None) -> None:
        super().__init__(group)
        self.runtime, self.request, self.seed, self.method = runtime, request, seed, method
        self.prompt, self.layout, self.params = request.prompt, request.layout, request.params
        self.tokens = list(request.prompt)  # The prompt and every token so far.
        self.finish_reason: str | None = None if request.limit else "length"
        self.started = time.perf_counter()
        self.deadline = None if self.params.timeout is None else self.started + self.params.timeout
        self.transcript = Transcript(runtime, self.params, self.new_text(), self.started)
        self.chooser = self.new_chooser(seed)

    def new_text(self) -> VisibleText:
        return VisibleText(self.runtime.tokenizer, self.prompt, self.params, self.request.stop_ids)

    def new_chooser(self, seed: int) -> Chooser:
        masks = processors.masks(self.params, len(self.prompt), self.request.stop_ids)
        masks += [self.request.grammar()] if self.request.grammar else []
        sampling = sampling_for(self.params, seed, self.runtime.vocab_size)
        return Chooser(self.params, sampling, masks, len(self.prompt), self.runtime)

    def steps(self, slots: list[Slot]) -> Steps[Completion]:
        if self.finish_reason is None:
            yield from self.method(self, slots)
        assert self.finish_reason is not None
        return self.complete(self.finish_reason)

    def interrupted(self, reason: str, error: Exception | None) -> Completion:
        return self.complete(reason, error)

    def complete(self, reason: str, error: Exception | None = None) -> Completion:
        return self.transcript.finish(reason, prompt_token_ids=list(self.prompt), seed=self.seed, error=error)

    @property
    def room(self) -> int:
        return self.request.limit - len(self.transcript)

    def next_feed(self, slot: Slot) -> Feed:
        """The whole prompt at first, and then the latest token."""
        first = len(self.tokens) == len(self.prompt)
        start = 0 if first else len(self.tokens) - 1
        inspected = self.params.return_hidden_states or self.params.return_attentions
        return Feed(slot, start, self.tokens[start:], 1, self.chooser.sampling, int(inspected), self.layout, first)

    def accept(self, choice: Choice) -> None:
        """Append a token, and set `finish_reason` if it is the last."""
        self.tokens.append(choice.token)
        halted = self.halts(self.tokens, choice)
        if self.transcript.add(choice, last=halted or self.room == 1) or halted:
            self.finish_reason = "stop"
        elif not self.room:
            self.finish_reason = "length"

    def halts(self, tokens: list[int], choice: Choice) -> bool:
        """Whether one of the user's stopping criteria is met by `tokens`, which end with `choice`."""
        if not self.params.stopping_criteria:
            return False
        assert choice.scores is not None
        arguments = processors.as_ids(tokens, choice.scores)[None], choice.scores[None]
        # All are asked at every step, since they may keep state.
        verdicts = [bool(torch.as_tensor(met(*arguments)).any()) for met in self.params.stopping_criteria]
        return any(verdicts) and len(tokens) - len(self.prompt) >= self.params.min_tokens

    def choose(self, slot: Slot, rows: Rows, row: int = 0, process: Processor | None = None) -> Choice:
        choice = self.chooser.choose(self.tokens, rows, row, process)
        if not self.params.return_attentions:
            return choice
        index = len(self.tokens) - 1
        maps = attention_maps(
            self.runtime.model,
            slot.lane.cache,
            rows.states[row],
            slot.number,
            index,
            self.layout.position(index),
        )
        return choice._replace(attentions=maps)
