"""The job that generates one completion, the moves that every decoding method is made of, and plain decoding."""

import hashlib
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from lockstep.engine.api.requests import Request
from lockstep.engine.api.results import Completion
from lockstep.engine.api.streams import Outlet
from lockstep.engine.cache.sequence import Sequence
from lockstep.engine.runner.passes import Buffers, Pass
from lockstep.engine.runner.rows import Rows
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import Feed, Job, Steps
from lockstep.engine.tokens.processors import Editor, Mask, Processor, as_ids
from lockstep.engine.tokens.sampler import Token, TokenSampler, sampling_for
from lockstep.engine.tokens.stopping import VisibleText
from lockstep.engine.tokens.transcript import Transcript
from lockstep.kernels.ops.convolution import NONE
from lockstep.text.chat.reply import Reply

Method = Callable[["Generation"], Steps[None]]
Grammar = Callable[[], Mask]  # It makes the mask for one sequence.
_Result = TypeVar("_Result")


def derive_seed(seed: int, number: int) -> int:
    """The seed of sample `number`. Hashing keeps the samples of neighbouring seeds apart."""
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8]) >> 1 if number else seed


class Decoding(Job[_Result]):
    """A job that continues a prompt, along one path or along several.

    A failure is noted in the completion. If the job `raises`, its future has the error in place of that completion.
    """

    def __init__(
        self, runtime: Runtime, request: Request, grammar: Grammar | None, seed: int, family: Hashable = None,
        raises: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(family)
        self._raises = raises
        self.runtime, self.request, self.seed, self._grammar = runtime, request, seed, grammar
        self.prompt, self.params, self.outlet = request.prompt, request.params, Outlet()
        self.started = time.perf_counter()
        self.deadline = None if self.params.timeout is None else self.started + self.params.timeout

    def new_sequence(self) -> Sequence:
        adapter = self.runtime.adapters.find(self.params.adapter)
        return Sequence(self.runtime.cache, self.owner, self.prompt, self.request.layout, adapter)

    def new_text(self) -> VisibleText:
        return VisibleText(self.runtime.tokenizer, self.prompt, self.params, self.request.stop_ids)

    def new_transcript(self, outlet: Outlet) -> Transcript:
        reply = Reply(self.request.reading, self.prompt, self.seed) if self.request.reading else None
        return Transcript(self.runtime, self.params, self.new_text(), self.started, outlet, reply)

    def new_sampler(self, seed: int) -> TokenSampler:
        vocab_size, mask = self.runtime.vocab_size, self._grammar() if self._grammar else None
        editor = Editor(self.params, len(self.prompt), self.request.stop_ids, mask, vocab_size)
        return TokenSampler(self.params, sampling_for(self.params, seed, vocab_size), editor, self.runtime)

    def halts(self, tokens: list[int], last: Token) -> bool:
        """Whether `tokens`, which end with `last`, meet one of the user's stopping criteria."""
        assert last.scores is not None
        arguments = as_ids(tokens, last.scores)[None], last.scores[None]
        # All are asked at every step, since they may keep state.
        verdicts = [bool(torch.as_tensor(met(*arguments)).any()) for met in self.params.stopping_criteria]
        return any(verdicts) and len(tokens) - len(self.prompt) >= self.params.min_tokens

    def origin(self) -> dict[str, Any]:
        """The fields of a completion that tell where it came from."""
        return {"prompt_token_ids": list(self.prompt), "seed": self.seed, "num_cached_tokens": self.owner.reused}

    def interrupted(self, reason: str, error: Exception | None) -> _Result:
        result = self.complete(reason, error)
        if error and self._raises:
            raise error
        return result

    @abstractmethod
    def complete(self, reason: str, error: Exception | None = None) -> _Result: ...


class Generation(Decoding[Completion]):
    """A job that makes one completion. Its `method` yields the feeds, through `next_feed` and `sample`."""

    sequence: Sequence  # It is made when the job starts, and lags behind `tokens` until the next feed.

    def __init__(
        self, runtime: Runtime, request: Request, grammar: Grammar | None, seed: int, family: Hashable, method: Method,
        raises: bool,
    ) -> None:  # fmt: skip
        super().__init__(runtime, request, grammar, seed, family, raises)
        self.tokens = list(request.prompt)  # The prompt, and every token so far.
        self.finish_reason: str | None = None if request.limit else "length"
        self.sampler, self._transcript, self._method = self.new_sampler(seed), self.new_transcript(self.outlet), method

    def steps(self) -> Steps[Completion]:
        if self.finish_reason is None:
            self.sequence = self.new_sequence()
            yield from self._method(self)
        assert self.finish_reason is not None
        return self.complete(self.finish_reason)

    def complete(self, reason: str, error: Exception | None = None) -> Completion:
        return self._transcript.finish(reason, error=error, **self.origin())

    @property
    def room(self) -> int:
        return self.request.limit - len(self._transcript)

    def next_feed(self, rows: int = 1) -> Feed:
        """A feed of all the tokens so far, with outputs for the last `rows` of its sequence."""
        self.sequence.append(self.tokens[len(self.sequence) :])
        inspects = self.params.return_hidden_states or self.params.return_attentions
        redraw = self.sampler.redraw_after(self.tokens)
        sampling = self.sampler.summing if redraw and rows == 1 else self.sampler.sampling
        given = len(self.tokens) == len(self.prompt)
        return Feed(self.sequence, rows, rows * inspects, sampling, given, redraws=(redraw,) if redraw else ())

    def sample(self, rows: Rows, row: int = 0, process: Processor | None = None) -> None:
        """Sample a token from one of `rows` and append it. If it is the last, this sets `finish_reason`."""
        token = self.sampler.sample(self.tokens, rows, row, process)
        if self.params.return_attentions:
            assert rows.hidden is not None
            token = token._replace(attentions=self._attention_weights(rows.hidden[row]))
        self.tokens.append(token.id)
        halted = bool(self.params.stopping_criteria) and self.halts(self.tokens, token)
        if self._transcript.add(token, last=halted or self.room == 1) or halted:
            self.finish_reason = "stop"
        elif not self.room:
            self.finish_reason = "length"

    def _attention_weights(self, hidden: torch.Tensor) -> torch.Tensor:
        """The last token's attention weights. The pass that has just run has left its keys in the cache."""
        model, sequence, work = self.runtime.model, self.sequence, Pass()
        work.add_tokens(self.tokens[-1:], sequence.table(), len(self.tokens) - 1, [NONE, NONE], sequence.layout)
        buffers = Buffers(work.size, model.device)
        buffers.load(work)
        adapters = self.runtime.adapters.of_one_row(sequence.adapter)
        return model.attention_weights(buffers.tensors, sequence.cache.tensors.groups(), hidden, adapters)


def decode(generation: Generation) -> Steps[None]:
    """Plain decoding, of one token for each pass."""
    room = generation.room
    while generation.finish_reason is None:
        feed, room = generation.next_feed(), room - 1
        feed.continues, feed.is_last = generation.sampler.draws_on_device and room > 0, room == 0
        [rows] = yield [feed]
        generation.sample(rows)
