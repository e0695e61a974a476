"""Speculation by shared noise.

A token's noise depends only on the seed, its position and its id. So the model can sample every drafted
position at once, and a draft is kept exactly as far as it equals those samples. The output cannot change.
"""

from itertools import takewhile

from lockstep.engine.cache.prefixes import common_prefix
from lockstep.engine.cache.sequence import Sequence
from lockstep.engine.cache.sizing import MOST_TENTATIVE
from lockstep.engine.cache.storage import Cache
from lockstep.engine.drafting.ngrams import Ngrams
from lockstep.engine.drafting.odds import UNSEEN, Kind, Odds, model_kind
from lockstep.engine.drafting.policy import Draft, Policy
from lockstep.engine.methods.generation import Generation
from lockstep.engine.runner.rows import Redraw
from lockstep.engine.scheduling.jobs import Feed, Steps
from lockstep.engine.tokens.sampler import TokenSampler

# A GPU starts on the next plain pass early, and a draft wastes that. So it does so only after this many without one.
_QUIET_PASSES = 8
# These draw an edited row of a draft only once the rows before it are kept. On a GPU that would be a wait for each row.
_DRAW_ROW_BY_ROW = ("cpu", "reference")


def speculate(generation: Generation, policy: Policy) -> Steps[None]:
    """Each pass samples a row for the last token and one for each drafted token. Then the next draft is made."""
    sequence, tokens, counts = generation.sequence, generation.tokens, generation.runtime.counts
    drafter, draft, quiet = Drafter(generation, policy), list[int](), 0
    while True:
        feed, start = generation.next_feed(rows=1 + len(draft)), len(tokens)
        quiet = 0 if draft else quiet + 1
        feed.is_last = generation.room == 1
        feed.continues = generation.sampler.draws_on_device and quiet > _QUIET_PASSES and not feed.is_last
        sequence.append(draft, tentative=True)
        if draft and feed.redraws and generation.runtime.backend not in _DRAW_ROW_BY_ROW:
            feed.redraws += drafter.redraws_along(draft)
        [rows] = yield [feed]
        for row in range(1 + len(draft)):
            generation.sample(rows, row)
            if generation.finish_reason or tokens[-1:] != draft[row : row + 1]:
                break
        if draft:
            sequence.truncate(len(tokens) - 1)
            counts.update(drafted=len(draft), accepted=common_prefix(draft, tokens[start:]))
        if generation.finish_reason:
            policy.note_reply(len(tokens) - len(generation.prompt))
            return
        drafter.learn(tokens[start:])
        draft = yield from drafter.propose()


class Drafter:
    """Makes one request's drafts. Each token comes from an n-gram or from the draft model, whichever promises more."""

    def __init__(self, generation: Generation, policy: Policy) -> None:
        self._generation, self._policy, cache = generation, policy, generation.runtime.draft_cache
        self._odds = Odds(policy.sampled_odds if generation.params.temperature else policy.greedy_odds)
        self._ngrams = Ngrams(generation.tokens, self._odds)
        self._model = DraftModel(generation, cache) if cache else None
        self._guesses: list[tuple[int, Kind]] = []  # The last draft, with the tokens that were not worth a row.
        self._is_trial = False
        self._sampler: TokenSampler | None = None  # The request's own must see only real tokens.

    def propose(self) -> Steps[list[int]]:
        policy, chances, model = self._policy, self._odds.chances, self._model
        most, guess = min(MOST_TENTATIVE, self._generation.room - 1), self._ngrams.guess([])
        # Plain passes come first, until their cost is known.
        if not (most and (guess or model) and policy.costs.knows(policy.costs.sequences)):
            return []
        worth = self._worth_with(model) if model and model.room else None
        draft, together = Draft(policy.costs, worth or policy.plain_worth, most), policy.costs.sequences
        while True:
            by_ngram = draft.prospect(chances[guess[1]]) if guess else 0
            if (
                model and worth and model.room > len(draft.tokens)
                and draft.prospect(chances[UNSEEN], policy.draft_costs[together], together) > by_ngram
            ):  # fmt: skip
                guess = yield from model.guess(draft.tokens)
                together = policy.draft_costs.sequences
            elif not by_ngram:
                break
            if not guess:
                break
            self._guesses.append(guess)
            draft.add(guess[0], chances[guess[1]])
            guess = self._ngrams.guess(draft.tokens)
        return draft.tokens[: draft.length] if self._guesses else (yield from self._trial(guess))

    def redraws_along(self, draft: list[int]) -> tuple[Redraw, ...]:
        """The edits that the rows after the first will have if they are kept."""
        generation = self._generation
        draft = list(takewhile(lambda token: token not in generation.request.stop_ids, draft))
        self._sampler = self._sampler or generation.new_sampler(generation.seed)
        try:
            return tuple(self._sampler.redraws_along(generation.tokens, draft))
        except ValueError:  # The grammar has failed. That is the request's failure only if its own text gets there.
            self._sampler = None
            return ()

    def learn(self, sampled: list[int]) -> None:
        """Take note of the tokens that the model has sampled since the last draft."""
        for token in sampled:
            self._ngrams.add(token)
        for token, (guess, kind) in zip(sampled, self._guesses, strict=False):
            if kind[0] == "model":
                self._odds.learn(kind, guess == token)
                self._odds.learn(UNSEEN, guess == token)
        if self._is_trial and len(sampled) > 1:
            self._policy.reward_trial()
        self._guesses, self._is_trial = [], False

    def _worth_with(self, model: "DraftModel") -> float | None:
        """A token's time with the draft model, if the rest of the reply will repay its catching up with the text."""
        policy, generation = self._policy, self._generation
        worth = policy.drafted_worth(self._odds.chances[UNSEEN])
        if (saving := policy.plain_worth - worth) <= 0:
            return None
        to_come = policy.tokens_to_come(len(generation.tokens) - len(generation.prompt), generation.room)
        return worth if saving * to_come > policy.draft_costs[model.behind] - policy.draft_costs[1] else None

    def _trial(self, guess: tuple[int, Kind] | None) -> Steps[list[int]]:
        """Draft a token now and then although it does not seem to pay, since the odds or the costs may have changed."""
        policy, model = self._policy, self._model
        if model and model.room:
            guess = (yield from model.guess([])) if policy.affords_trial(policy.draft_costs[model.behind]) else None
        elif guess and not policy.affords_trial(0):
            guess = None
        if guess:
            self._guesses, self._is_trial = [guess], True
        return [token for token, _ in self._guesses]


class DraftModel:
    """Samples from a smaller model with the request's own settings and noise, which is why the two often agree.

    Models with one tokenizer often pad their vocabularies to different sizes, so each may lack ids of the other.
    """

    def __init__(self, generation: Generation, cache: Cache) -> None:
        self._generation, self._runtime, self._text = generation, generation.runtime, generation.tokens
        self._sampler = generation.new_sampler(generation.seed)  # The request's own must see only real tokens.
        self._sequence = Sequence(cache, generation.owner, self._readable(self._text))
        self._certain = len(self._text)  # So many of the sequence's tokens are known to be the text's.
        self._reusable = self._sequence.reusable

    @property
    def room(self) -> int:
        """The longest draft that its cache holds."""
        return max(0, self._sequence.cache.capacity - len(self._text))

    @property
    def behind(self) -> int:
        """About how many tokens it must compute for its next guess."""
        return max(1, len(self._text) - (self._sequence.computed or self._reusable))

    def guess(self, draft: list[int]) -> Steps[tuple[int, Kind] | None]:
        """The token after the text and `draft`, unless the model lacks it or could never get there."""
        sequence, certain = self._sequence, self._certain
        if new := self._readable(self._text[certain:]):
            kept = common_prefix(sequence.tokens[certain:], new)
            sequence.truncate(certain + kept)
            sequence.append(new[kept:])
            self._certain = len(self._text)
        sequence.append(self._readable(draft[len(sequence) - self._certain :]), tentative=True)
        try:
            redraw = self._redraw_after(draft)
        except ValueError:  # The draft has left the grammar, whose mask does not recover from that.
            self._sampler = self._generation.new_sampler(self._generation.seed)
            return None
        sampling = self._sampler.summing if redraw else self._sampler.sampling
        [rows] = yield [Feed(sequence, sampling=sampling, redraws=(redraw,) if redraw else ())]
        redrawn = rows.redrawn(0)
        token, logprobs = (redrawn.token, redrawn.logprobs) if redrawn else (rows.tokens[0], rows.logprobs[0])
        return (token, model_kind(logprobs[-1])) if token < self._runtime.vocab_size else None

    def _redraw_after(self, draft: list[int]) -> Redraw | None:
        """The request's penalties and masks, which fit only logits of the model's own size."""
        if self._sampler.takes_step_token or self._runtime.draft_vocab_size != self._runtime.vocab_size:
            return None
        return self._sampler.redraw_after(self._text + draft)

    def _readable(self, tokens: list[int]) -> list[int]:
        """Any token can stand in for one that the draft model lacks, since only the guesses depend on it."""
        return [token if token < self._runtime.draft_vocab_size else 0 for token in tokens]
