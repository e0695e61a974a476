"""Random appends, forks, cuts and evictions on small pools, through the real scheduler.

The model is a stand-in whose state for a token is a hash of all the tokens up to it. At each pass it checks that every
layer finds the right hashes in whatever it reads, so a page or snapshot that is shared or given back wrongly shows.
"""

import random
import zlib
from collections import Counter
from itertools import accumulate

import numpy
import pytest
import torch

from lockstep.engine.cache.sequence import Sequence
from lockstep.engine.cache.sizing import MOST_TENTATIVE, Needs, Planner
from lockstep.engine.cache.storage import Cache
from lockstep.engine.runner.rows import Logits, QueuedRows, Rows
from lockstep.engine.scheduling.jobs import Feed, Job
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.kernels.ops.attention import PAGE
from lockstep.kernels.ops.convolution import NONE, ZEROS
from lockstep.models.state import CacheTensors, PagedState, RecurrentState
from lockstep.support.memory import allocate_cache

FULL, RECURRENT = PagedState(1, 1), RecurrentState((512,))
MODELS = {
    "full": [FULL],
    "sliding": [PagedState(1, 1, window=20)],
    "recurrent": [RECURRENT],
    "hybrid": [FULL, RECURRENT],
    "everything": [FULL, PagedState(1, 1, window=1), PagedState(1, 1, window=37), RECURRENT],
}
LENGTH, WIDTH = 120, 6


def chained(before, token):
    return zlib.crc32(bytes([token]), before) >> 8  # Float32 holds 24 bits.


class HashingModel:
    def __init__(self, tensors, queues):
        self.queues, self.guessed = queues, 0
        self.groups = {
            state: [own.numpy() for own in group] for state, group in zip(tensors.states, tensors.groups(), strict=True)
        }

    def __call__(self, work):
        inputs, hashes = work.inputs, []
        if work.carried:
            tokens, leading = work.carried
            inputs, self.guessed = (
                inputs._replace(ids=tokens[inputs.ids[:leading]].tolist() + inputs.ids[leading:]),
                self.guessed + leading,
            )
        places = [inputs.places[start : start + 2] for start in range(0, len(inputs.places), 3)]
        for state, group in self.groups.items():
            if isinstance(state, PagedState):  # As in the kernels, all tokens are written before any is read.
                own = [self.write(state, group, *place, token) for place, token in zip(places, inputs.ids, strict=True)]
                for place in places:
                    self.read(state, group, *place)
            else:
                own = self.recur(group[0][0], inputs)
            hashes += [own] if own and None not in own else []
        assert all(own == hashes[0] for own in hashes)
        found, source = [hashes[0][row] for row in inputs.logit_rows], Logits(None, None)
        tokens = [own % 3 for own in found]  # The whole hash stands in for a token's log-probabilities.
        if self.queues:
            return QueuedRows(torch.tensor(tokens), torch.tensor(found), source, None, lambda tensors: lambda: tensors)
        return Rows(tokens, found, source)

    def write(self, state, group, table, index, token):
        """A key holds the token, and a value its hash. With a window of 1, no hash is at hand to go on from."""
        keys, values, tables = group
        before = int(values[0, 0, tables[table, (index - 1) // PAGE], (index - 1) % PAGE, 0]) if index else 0
        own = None if state.window == 1 else chained(before, token)
        entry = 0, 0, tables[table, index // PAGE], index % PAGE, 0
        keys[entry], values[entry] = token, own or 0
        return own

    def read(self, state, group, table, index):
        keys, values, tables = group
        first = max(0, index + 1 - state.window) if state.window else 0
        pages, slots = divmod(numpy.arange(first, index + 1), PAGE)
        pages = tables[table, pages]
        assert pages.min() >= 0
        tokens, hashes = (own[0, 0, pages, slots, 0].tolist() for own in (keys, values))
        assert hashes[1:] == list(map(chained, map(int, hashes), map(int, tokens[1:])))

    def recur(self, snapshots, inputs):
        reads, writes, hashes = inputs.handovers[::2], inputs.handovers[1::2], []
        assert not (set(reads) & set(writes)) - {NONE}
        for token, read, write in zip(inputs.ids, reads, writes, strict=True):
            hashes.append(
                chained(hashes[-1] if read == NONE else 0 if read == ZEROS else int(snapshots[read, 0]), token)
            )
            if write != NONE:
                snapshots[write, 0] = hashes[-1]
        return hashes


class RandomJob(Job):
    def __init__(self, cache, rng, stems, family):
        super().__init__(family)
        self.cache, self.rng, self.stems = cache, rng, stems
        self.least_width = self.most_width = rng.randint(1, 3)
        self.sampled = {}

    def some_tokens(self, most):
        return self.rng.choices(range(3), k=self.rng.randint(1, most))

    def steps(self):
        rng, live = self.rng, []
        for _ in range(rng.randint(1, 25)):
            if not live:
                live.append(Sequence(self.cache, self.owner, rng.choice(self.stems)[: rng.randint(1, 70)]))
            sequence, move = rng.choice(live), rng.random()
            if move < 0.2 and len(live) < 4:
                live.append(sequence.fork())
            elif move < 0.4:
                length = max(1, len(sequence) - rng.choice([1, 2, 5, 40]))
                assert sequence.truncate(length) <= length
            elif move < 0.45:
                sequence.evict(keep=rng.random() < 0.5)
            elif move < 0.5:
                live.remove(sequence)
                sequence.release(keep=rng.random() < 0.5)
            feeds = [self.feed(own) for own in rng.sample(live, min(len(live), self.width))]
            for feed, rows in zip(feeds, (yield feeds) if feeds else [], strict=True):
                expected = list(accumulate(feed.sequence.tokens, chained, initial=0))
                assert rows.logprobs == expected[-feed.logit_rows :]
                self.sampled[feed.sequence] = rows.tokens[-1:]

    def feed(self, sequence):
        sequence.truncate(LENGTH - 40)
        sampled = self.sampled.get(sequence) if self.rng.random() < 0.5 else None
        sequence.append(sampled or self.some_tokens(self.rng.choice([1, 1, 25])))
        draft = self.some_tokens(MOST_TENTATIVE) if self.rng.random() < 0.3 else []
        sequence.append(draft, tentative=True)
        return Feed(sequence, 1 + len(draft), given=self.rng.random() < 0.2, continues=self.rng.random() < 0.7)


def assert_accounted_for(cache, scheduler):
    """Each unit has as many holders as there are sequences that have it, and none is both free and in use."""
    sequences = [sequence for owner in scheduler.running for sequence in owner.sequences]
    held = [[page for own in sequences for page in own._pages[kind] if page >= 0] for kind in range(len(cache.pages))]
    held.append(
        [unit for own in sequences for unit in (*own._snapshots.values(), own._next_snapshot) if unit is not None]
    )
    for pool, units in zip(cache.pools, held, strict=False):
        assert pool.holders == Counter(units)
        assert sorted([*pool.holders, *pool._idle, *pool._free]) == list(range(pool._used))
        assert pool._used <= pool.size
        assert set(pool._idle) == pool._listed.keys() - pool.holders.keys()


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_random_sequences_always_find_their_own_state_and_leak_nothing(model, shares_prefixes):
    counts = Counter()
    for seed in range(8):
        rng, needs = random.Random(seed), Needs(dict.fromkeys(MODELS[model], 1), torch.float32, LENGTH)
        chunk, planner = rng.choice([1, 7, 64]), Planner([needs], WIDTH, 64, speculates=True)
        [size] = planner.plan(LENGTH, None, 1 << 30, is_lazy=True).sizes
        # With no more than one sequence needs, up to room for all.
        pages, snapshots = [(8, 2), (9, 3), (14, 9), (200, 100)][seed % 4]
        size = size._replace(pages=dict.fromkeys(size.pages, pages), snapshots=snapshots)
        allocate_cache(tensors := CacheTensors(needs.states, size, needs.dtype), torch.device("cpu"))
        cache = Cache(tensors, LENGTH, shares_prefixes, frugal=False)
        scheduler = Scheduler({cache: (run := HashingModel(tensors, queues=seed >= 4))}, WIDTH, chunk, counts)
        stems, families = [rng.choices(range(3), k=70) for _ in range(2)], [None, object(), object()]
        jobs = [RandomJob(cache, rng, stems, rng.choice(families)) for _ in range(10)]
        for job in jobs:
            scheduler.submit(job)
        cancelled = set()
        for _ in range(50_000):
            scheduler.step()
            assert_accounted_for(cache, scheduler)
            if rng.random() < 0.003:
                cancelled.add(job := rng.choice(jobs))
                scheduler.interrupt(job, "cancelled")
            elif rng.random() < 0.003:
                cache.forget_prefixes()
            if not scheduler.busy:
                break
        for job in set(jobs) - cancelled:
            assert job.future.result(timeout=0) is None, seed
        assert not scheduler._flights
        counts["guessed"] += run.guessed
        assert cache.held_bytes == 0 and (shares_prefixes or cache.idle_bytes == 0)
        cache.forget_prefixes()
        assert cache.idle_bytes == 0 and not cache.index._roots and not cache._tables
    assert counts["preempted"] and counts["reused_tokens"] and counts["guessed"]
