"""Seeded scenarios in which one engine does everything at once, and every result has the bits that it has alone.

A scenario draws a weight format, a cache, a draft and a small pool for a family. It then starts requests of every kind,
cancels some, replaces adapters and updates the weights. Each result is compared with that of a plain engine, which was
loaded from the weights and adapters of that moment, runs one request at a time and reuses nothing.
"""

import random
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from unittest.mock import patch

import pytest

from bench.peers.gguf_writer import Conversion
from lockstep import BeamSearch, Engine, save_quantized
from lockstep.engine.runner import modes
from lockstep.engine.runner.cuda_graphs import GraphRunner
from tests.adapters import linear_modules
from tests.checkpoints import FAMILIES
from tests.engine.support import PATIENCE, QUIET, assert_idle, joined, random_ids
from tests.engine.test_laws import random_params
from tests.engine.test_step_graphs import CPU, FakeRecorder
from tests.extras import needs
from tests.gguf_models import random_blocks

pytestmark = [needs("constrained"), pytest.mark.filterwarnings("ignore:This engine rounds updates")]

BEAMS = 3
GRAMMARS = [
    {"regex": "[a-h ]{4,40}"},
    {"regex": "(the sea )+is cold"},
    {"choice": ["green tea", "green water", "cold"]},
    {"json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 2}},
]
FEATURES = ("preempted", "accepted", "reused_tokens", "cut short", "updates", "adapted", "constrained", "forked")


class Pace:
    """Holds an engine's thread between passes, so that the seed and not the clock decides what runs beside what."""

    def __init__(self, engine):
        self._commands, scheduler = engine._worker._commands, engine._worker.scheduler
        self._scheduler, self._step = scheduler, scheduler.step
        scheduler.step = self._wait

    def _wait(self):
        self._commands.get()()

    def run(self, passes):
        def run():
            for _ in range(passes):
                if self._scheduler.busy:
                    self._step()
            done.set_result(None)

        done = Future()
        self._commands.put(run)
        done.result(PATIENCE)

    @contextmanager
    def released(self):
        """Inside this, the engine runs freely, as a call that blocks needs it to."""
        self._commands.put(partial(setattr, self._scheduler, "step", self._step))
        yield
        self._commands.put(partial(setattr, self._scheduler, "step", self._wait))


def smallest_pool(source, options):
    """The bytes of a cache that holds one sequence of 64 tokens, and less than twice that."""
    for size in (1 << power for power in range(14, 30)):
        with suppress(ValueError), Engine.load(source, kv_cache_memory_bytes=size, **options) as engine:
            if engine.stats()["max_seq_len"] >= 64:
                return size
    raise AssertionError("no cache was large enough")


class Scenario(ExitStack):
    def __init__(self, family, seed, tiny, lora, scratch):
        super().__init__()
        self.rng = rng = random.Random(f"{family} {seed}")
        self.seen, self.stem = Counter(), random_ids(120, seed)
        self.versions = [tiny(family), tiny(family, seed=1)]
        self.shared = QUIET | {
            "weights": rng.choice(["exact", "bf16", "fp16", "int8", "int6", "int4"]),
            "cache_dtype": rng.choice(["auto", "bf16", "int8"]),
        }
        self.sources = [each.folder for each in self.versions]
        if family == "llama" and seed % 2:
            self._use_a_gguf_file(tiny, scratch / f"{family}-{seed}.gguf")
        elif self.shared["weights"].startswith("int") and rng.random() < 0.5:
            self.sources[0] = scratch / f"{family}-{seed}"
            save_quantized(self.versions[0].folder, self.sources[0], weights=self.shared["weights"])

        base = self.versions[0]
        targets = "all-linear" if family == "gpt2" else linear_modules(base.model)
        self.folders = [lora(base, seed=own, r=4 + 13 * own, target_modules=targets).folder for own in range(2)]
        self.adapters = {}  # For each name that is loaded, the number of its folder.
        self.version, self.updates = 0, 0
        self.plain, self.checks, self.cancels = {}, [], []
        self.engine = self._load_the_busy_engine(tiny)
        self.room = min(120, self.engine.stats()["max_seq_len"])
        self.pace = Pace(self.engine)

    def _use_a_gguf_file(self, tiny, path):
        self.versions = [tiny(hidden_size=256, intermediate_size=256)]
        folder, types = self.versions[0].folder, cycle(self.rng.sample(["Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_XS"], 5))
        file = Conversion(folder).write(path, lambda _, values: random_blocks(next(types), values.shape, 0.05))
        self.sources = [file]
        self.shared |= {"weights": "exact", "tokenizer": folder}

    def _load_the_busy_engine(self, tiny):
        rng = self.rng
        options = self.shared | {
            "max_batch": rng.randint(BEAMS, 9),
            "prefill_chunk": rng.choice([5, 16, 40, 256]),
            "enable_prefix_caching": rng.random() < 0.8,
            "threads": rng.choice([1, 1, 2]),
            "draft": rng.choice([None, "ngram", self.sources[0], self.sources[0], tiny("lfm2", seed=2).folder]),
        }
        options["kv_cache_memory_bytes"] = smallest_pool(self.sources[0], options) * rng.choice([1, 1, 2, 8])
        mode = rng.choice(["replay", "replay", "eager", "queued"])
        if mode != "queued":
            return self.enter_context(Engine.load(self.sources[0], compile=mode, **options))
        # As on a GPU, passes are padded and queued, and the next is started on a guess.
        sizes = options["max_batch"], min(options["prefill_chunk"], 40)
        with patch.object(modes, "Runner", lambda step, _: GraphRunner(step, None, FakeRecorder(), *sizes, CPU)):
            options |= {"compile": "eager", "prefill_chunk": sizes[1]}
            return self.enter_context(Engine.load(self.sources[0], **options))

    def play(self, moves):
        requests = [self.sample, self.stream, self.stream, self.search, self.choose]
        changes = [self.change_an_adapter] * 2 + [self.update_weights, self.forget_prefixes]
        self.change_an_adapter()
        for _ in range(moves):
            self.rng.choice(self.rng.choices([requests, [self.cancel], changes], [14, 4, 3])[0])()
            self.pace.run(self.rng.choice([0, 0, 1, 2, 5]))
        with self.pace.released():
            for check in self.checks:
                check()
            assert_idle(self.engine)
        stats = self.engine.stats()
        return self.seen + Counter({name: stats[name] for name in FEATURES[:3]}, updates=self.updates)

    # These are the moves. Each request leaves a check, which runs at the end.

    def sample(self):
        prompt, params, alone = self._request()
        count = self.rng.randint(1, 3)
        futures = self.engine.submit(prompt, params, count)
        self.cancels += [future.cancel for future in futures]

        def check(future):
            if not future.cancelled():
                out = future.result(PATIENCE)
                assert out == alone.stamped(alone.engine.generate(prompt, alone.params(params, seed=out.seed)))
                self._check_score(alone, params, out)

        self.checks += [partial(check, future) for future in futures]

    def stream(self):
        prompt, params, alone = self._request()
        stream = self.engine.stream(prompt, params)
        self.cancels.append(stream.cancel)
        if self.rng.random() < 0.3:  # A random cancellation seldom meets a request in the middle of its reply.
            self.pace.run(self.rng.randint(3, 12))
            stream.cancel()

        def check():
            out, whole = joined(stream), alone.stamped(alone.engine.generate(prompt, alone.params(params)))
            if out.finish_reason != "cancelled":
                assert out == whole
            count = len(out.token_ids)
            assert (out.token_ids, out.logprobs) == (whole.token_ids[:count], whole.logprobs[:count])
            self.seen["cut short"] += 0 < count < len(whole.token_ids)

        self.checks.append(check)

    def search(self):
        prompt, params, alone = self._request()
        params = replace(params, dola_layers=None, max_tokens=min(params.max_tokens, 12))
        future = self.engine.submit_search(prompt, params, BeamSearch(BEAMS))
        self.cancels.append(future.cancel)

        def check():
            if not future.cancelled():
                expected = alone.engine.submit_search(prompt, alone.params(params), BeamSearch(BEAMS)).result(PATIENCE)
                assert future.result(PATIENCE) == list(map(alone.stamped, expected))
                self.seen["forked"] += 1

        self.checks.append(check)

    def choose(self):
        prompt, params, alone = self._request()
        choices = [random_ids(self.rng.randint(1, params.max_tokens), number) for number in range(4)]
        future = self.engine.submit_choices(prompt, choices, adapter=params.adapter)
        self.cancels.append(future.cancel)

        def check():
            if not future.cancelled():
                adapter = alone.params(params).adapter
                assert future.result(PATIENCE) == [alone.engine.score(prompt, own, adapter=adapter) for own in choices]

        self.checks.append(check)

    def cancel(self):
        if self.cancels:
            self.rng.choice(self.cancels[-6:])()

    def change_an_adapter(self):
        name = self.rng.choice(["first", "second"])
        with self.pace.released():
            if name in self.adapters and self.rng.random() < 0.3:
                self.engine.unload_adapter(name)
                del self.adapters[name]
            else:
                self.adapters[name] = 1 - self.adapters.get(name, len(self.adapters))
                self.engine.load_adapter(name, self.folders[self.adapters[name]])

    def update_weights(self):
        if len(self.versions) > 1:
            self.version, self.updates = 1 - self.version, self.updates + 1
            with self.pace.released():
                self.engine.update_weights(self.versions[self.version].model)

    def forget_prefixes(self):
        with self.pace.released():
            self.engine.reset_prefix_cache()

    def _request(self):
        rng = self.rng
        new = rng.randint(2, self.room // 2)
        prompt = self.stem[: rng.choice([0, 15, 16, 33, 48, 100])] + random_ids(rng.randint(1, 6), rng.randrange(4))
        params = replace(random_params(rng), max_tokens=new, adapter=rng.choice([None, *self.adapters]))
        if rng.random() < 0.5:
            params = replace(params, ignore_eos=True, stop=(), stop_token_ids=())
        if (kind := rng.random()) < 0.25:
            params = replace(params, **rng.choice(GRAMMARS))
        elif kind < 0.45:  # It repeats itself, so n-grams have something to draft.
            params = replace(params, logit_bias={5: 30, 6: 28})
        elif kind < 0.5:
            params = replace(params, dola_layers=[0], repetition_penalty=1.2)
        self.seen.update(constrained=kind < 0.25, adapted=params.adapter is not None)
        return prompt[: self.room - new], params, Alone(self._plain_engine(), dict(self.adapters), self.updates)

    def _plain_engine(self):
        if self.version not in self.plain:
            options = self.shared | {"max_batch": BEAMS, "enable_prefix_caching": False}
            self.plain[self.version] = self.enter_context(Engine.load(self.sources[self.version], **options))
            for number, folder in enumerate(self.folders):
                self.plain[self.version].load_adapter(str(number), folder)
        return self.plain[self.version]

    def _check_score(self, alone, params, out):
        if params.logprobs_mode != "processed" and params.dola_layers is None:
            temperature = params.temperature if params.logprobs_mode == "tempered" else 1
            score = alone.engine.score(
                out.prompt_token_ids, out.token_ids, temperature, adapter=alone.params(params).adapter
            )
            assert score.logprobs == out.logprobs


class Alone:
    """The plain engine for a request, which has every adapter under the number of its folder."""

    def __init__(self, engine, adapters, updates):
        self.engine, self._adapters, self._updates = engine, adapters, updates

    def params(self, params, **changes):
        return replace(params, adapter=params.adapter and str(self._adapters[params.adapter]), **changes)

    def stamped(self, completion):
        return replace(completion, weights_version=self._updates)


@pytest.mark.parametrize("group", range(3))
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(2, 10))])
def test_every_result_is_what_it_is_alone(tiny, lora, tmp_path, seed, group):
    seen = Counter()
    for family in FAMILIES[group::3]:
        with Scenario(family, seed, tiny, lora, tmp_path) as scenario:
            print(family, scenario.engine.stats())  # pytest shows this if the scenario fails.
            seen += scenario.play(moves=30)
    assert [name for name in FEATURES if not seen[name]] == []
