"""Batched = alone; streamed = whole; used = fresh; generated = scored; with a draft = without. All bit for bit."""

import random
from dataclasses import dataclass, replace
from itertools import cycle

import pytest

from bench.peers.gguf_writer import Conversion
from lockstep import Engine, SamplingParams
from tests.adapters import UNEVEN, linear_modules
from tests.checkpoints import RECENT
from tests.engine.support import GPT2, QUIET, SMOL, assert_idle, cache_state, greedy, joined, random_ids, seeded
from tests.gguf_models import random_blocks

LONG = {"llama": {"max_position_embeddings": 512}, "gpt2": {"n_positions": 512}}
LONG["gemma2"] = LONG["llama"] | {"sliding_window": 37}
LONG |= dict.fromkeys(("lfm2", *RECENT), LONG["llama"])
LONG |= dict.fromkeys(("mistral", "smollm3", "mixtral", "olmo3", "gpt_oss", "gemma4"), LONG["gemma2"])
# Between them, the first of these have all that the recent families add. `make large` runs the others too.
WORKLOADS = [("qwen3_5_moe", "int8"), ("gemma4", "exact"), ("gpt_oss", "bf16"), ("granitemoe", "int4")]
EVERY_FAMILY = [pytest.param((family, "exact"), marks=pytest.mark.large) for family in RECENT if family != "gemma4"]


@dataclass(frozen=True)
class Workload:
    folder: object
    weights: str
    prompts: list
    params: list
    alone: list  # Each from an engine of one sequence that reuses nothing.
    adapters: dict  # The folders of those that some requests name.


def random_params(rng):
    optional = {
        "top_k": rng.choice([1, 5, 40]),
        "top_p": rng.choice([0.3, 0.9]),
        "min_p": 0.05,
        "repetition_penalty": 1.3,
        "frequency_penalty": -0.8,
        "top_logprobs": 3,
        "min_tokens": 2,
        "stop": ["e", "ab"],
        "stop_token_ids": rng.sample(range(290), 12),
    }
    return SamplingParams(
        max_tokens=rng.randint(2, 24),
        temperature=rng.choice([0, 0.3, 0.7, 1, 1.5]),
        seed=rng.getrandbits(64),
        logprobs_mode=rng.choice(["raw", "tempered", "processed"]),
        **{name: value for name, value in optional.items() if rng.random() < 0.25},
    )


@pytest.fixture(
    scope="module",
    params=[
        ("llama", "exact"),
        ("llama", "int8"),
        ("llama", "int6"),
        ("llama", "int4"),
        ("gpt2", "exact"),
        ("gemma2", "bf16"),
        ("mistral", "exact"),
        ("lfm2", "exact"),
        ("lfm2", "int4"),
        ("llama", "exact", "adapters"),
        ("qwen3_5_moe", "int8", "adapters"),
        *WORKLOADS,
        *EVERY_FAMILY,
    ],
    ids="-".join,
)
def work(request, tiny, lora):
    (family, weights, *is_adapted), adapters = request.param, {}
    if is_adapted:
        base = tiny(family, **LONG[family])
        adapters["all"] = lora(base, r=16, target_modules=linear_modules(base.model)).folder
        adapters["uneven"] = lora(base, **UNEVEN if family == "llama" else {"target_modules": ["lm_head"]}).folder
    return workload(tiny, family, weights, adapters=adapters)


@pytest.fixture
def load(load, request):
    """A test's engines have the adapters of its workload."""
    adapters = request.getfixturevalue("work").adapters if "work" in request.fixturenames else {}
    return lambda *arguments, **options: with_adapters(load(*arguments, **options), adapters)


def with_adapters(engine, adapters):
    for name, folder in adapters.items():
        engine.load_adapter(name, folder)
    return engine


def workload(tiny, family, weights, source=None, adapters=(), **options):
    rng, folder = random.Random(family + weights), source or tiny(family, **LONG[family]).folder
    stem = random_ids(300)
    prompts = [stem[:length] + random_ids(rng.randint(1, 9), length) for length in (0, 1, 15, 16, 40, 250, 256, 300)]
    prompts += [[7], stem[:6] * 8, stem[:33], stem[:33]]
    rng.shuffle(prompts)
    params = [random_params(rng) for _ in prompts]
    # Requests that repeat themselves, so that n-gram drafts are accepted, and in the second one also refused.
    prompts += [stem[:9], stem[:9]]
    params += [seeded(40, logit_bias={5: 30, 6: 28}), seeded(20, temperature=20, logit_bias={5: 900, 6: 900})]
    params = [replace(own, adapter=name) for own, name in zip(params, cycle([*adapters, None]))]
    with Engine.load(folder, weights=weights, max_batch=1, enable_prefix_caching=False, **QUIET, **options) as engine:
        alone = list(map(with_adapters(engine, dict(adapters)).generate, prompts, params))
    return Workload(folder, weights, prompts, params, alone, dict(adapters))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch": 3, "prefill_chunk": 7},
        {"max_batch": 13, "prefill_chunk": 512, "enable_prefix_caching": False},
        {"max_batch": 5, "prefill_chunk": 100, "threads": 2},
    ],
    ids=str,
)
def test_batched_equals_alone(load, work, options):
    assert load(work.folder, weights=work.weights, **options).generate_batch(work.prompts, work.params) == work.alone


def test_streamed_equals_whole(load, work):
    engine = load(work.folder, weights=work.weights, max_batch=4)
    assert [joined(stream) for stream in list(map(engine.stream, work.prompts, work.params))] == work.alone


def test_used_equals_fresh(load, work):
    engine, rng = load(work.folder, weights=work.weights, max_batch=3, prefill_chunk=50), random.Random(1)
    for index in rng.choices(range(len(work.prompts)), k=16):
        other = rng.choice(work.prompts)
        abandoned = engine.stream(other, seeded(100))
        rng.choice([abandoned.__next__, lambda: engine.score(other, [1, 2, 3]), lambda: None])()  # noqa: B023
        abandoned.cancel()
        assert engine.generate(work.prompts[index], work.params[index]) == work.alone[index]
    assert engine.stats()["reused_tokens"]
    assert_idle(engine)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk": 11, "max_batch": 2}], ids=str)
def test_generated_equals_scored(load, work, options):
    engine = load(work.folder, weights=work.weights, **options)
    for prompt, params in zip(work.prompts, work.params, strict=True):
        mode = "raw" if params.logprobs_mode == "raw" else "tempered"
        out = engine.generate(prompt, replace(params, logprobs_mode=mode))
        temperature = 1.0 if mode == "raw" else params.temperature
        score = engine.score(
            prompt, out.token_ids, temperature, top_logprobs=params.top_logprobs, adapter=params.adapter
        )
        assert (score.logprobs, score.top_logprobs) == (out.logprobs, out.top_logprobs)
        choices = engine.choose(prompt, [[3, 4], out.token_ids, [5]], temperature, adapter=params.adapter)
        assert choices[1].logprobs == out.logprobs


@pytest.mark.parametrize("draft", ["ngram", "itself in int4", "a stranger"])
def test_with_a_draft_equals_without(load, tiny, work, draft):
    options = {
        "ngram": {"draft": "ngram"},
        "itself in int4": {"draft": work.folder, "draft_weights": "int4", "prefill_chunk": 64},
        "a stranger": {"draft": tiny("gpt2", seed=1).folder},  # With fewer positions than some prompts have.
    }[draft]
    engine = load(work.folder, weights=work.weights, max_batch=4, **options)
    assert engine.generate_batch(work.prompts, work.params) == work.alone
    stats = engine.stats()
    assert stats["drafted"] > stats["accepted"] >= (0 if draft == "a stranger" else 10)


@pytest.mark.parametrize("draft", [None, "ngram", "itself"])
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_preempted_equals_alone(load, work, enable_prefix_caching, draft):
    """The pool is a quarter of what the requests would take together."""
    options = {
        "weights": work.weights,
        "max_batch": 13,
        "prefill_chunk": 40,
        "enable_prefix_caching": enable_prefix_caching,
    }
    options["draft"] = work.folder if draft == "itself" else draft
    params = [replace(own, max_tokens=90, ignore_eos=True, stop=(), stop_token_ids=()) for own in work.params]
    tokens = sum(len(prompt) + 90 for prompt in work.prompts)
    whole = load(work.folder, **options | {"max_batch": 1, "max_seq_len": 512}).stats()["kv_cache_memory_bytes"]
    engine = load(work.folder, kv_cache_memory_bytes=whole * tokens // 512 // 4, **options)
    alone = load(work.folder, weights=work.weights, max_batch=1, enable_prefix_caching=False)
    assert engine.generate_batch(work.prompts, params) == alone.generate_batch(work.prompts, params)
    assert engine.stats()["preempted"]
    assert_idle(engine)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        pytest.param(family, mode, marks=[pytest.mark.large] * (mode == "aot" and family not in dict(WORKLOADS[:2])))
        for family in RECENT
        for mode in ("eager", "replay", "aot")
    ],
)
def test_all_the_laws_in_each_kind_of_step(load, tiny, family, mode):
    assert_all_laws(load, workload(tiny, family, "exact"), mode)


@pytest.mark.parametrize("mode", ["replay", pytest.param("aot", marks=pytest.mark.large)])
def test_all_the_laws_for_a_gguf_file_of_every_type(load, tiny, tmp_path, mode):
    """Neighbouring matrices differ in type, so the queries, keys and values do, and the gates and their values."""
    folder = tiny(hidden_size=256, intermediate_size=256, **LONG["llama"]).folder
    types = cycle(["Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "MXFP4", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
    file = Conversion(folder).write(
        tmp_path / "a.gguf", lambda _, values: random_blocks(next(types), values.shape, 0.05)
    )
    assert_all_laws(load, workload(tiny, "llama", "exact", file, tokenizer=folder), mode, tokenizer=folder)


@pytest.mark.parametrize(
    ("family", "sizes", "mode"),
    [
        ("llama", {"head_dim": 80}, "replay"),
        ("gemma4", {}, "eager"),
        ("gpt_oss", {}, "replay"),
        pytest.param("llama", {"head_dim": 80}, "aot", marks=pytest.mark.large),
        pytest.param("llama", {"head_dim": 80}, "default", marks=pytest.mark.large),
    ],
)
def test_all_the_laws_with_an_int8_cache(load, tiny, family, sizes, mode):
    work = workload(tiny, family, "exact", tiny(family, **LONG[family] | sizes).folder, cache_dtype="int8")
    assert_all_laws(load, work, mode, cache_dtype="int8")


def assert_all_laws(load, work, mode, **options):
    engine = load(work.folder, compile=mode, max_batch=5, prefill_chunk=60, draft="ngram", threads=2, **options)
    assert engine.generate_batch(work.prompts, work.params) == work.alone
    assert [joined(stream) for stream in list(map(engine.stream, work.prompts, work.params))] == work.alone
    for out, params in zip(work.alone, work.params, strict=True):
        if params.logprobs_mode == "raw":
            assert engine.score(out.prompt_token_ids, out.token_ids).logprobs == out.logprobs
    stats = engine.stats()
    assert stats["compile"] == mode and stats["reused_tokens"] and stats["drafted"] > stats["accepted"] > 0


def test_a_cache_full_of_nan_changes_nothing(load, work):
    engine = load(work.folder, weights=work.weights)
    for tensor in cache_state(engine):
        tensor.fill_(float("nan"))
    assert engine.generate_batch(work.prompts, work.params) == work.alone


def test_a_prefill_of_one_token_at_a_time(load):
    prompts = [random_ids(length) for length in (20, 3, 35)]
    assert load(prefill_chunk=1).generate_batch(prompts, seeded()) == load().generate_batch(prompts, seeded())


def test_a_seed_among_unseeded_rows(engine):
    alone, unseeded = engine.generate([5, 6], seeded()), seeded(seed=None)
    for row in (0, 2):
        outs = engine.generate_batch([[5, 6]] * 3, [seeded() if index == row else unseeded for index in range(3)])
        assert outs[row] == alone
        assert len({out.seed for out in outs}) == 3
        assert engine.generate([5, 6], seeded(seed=outs[1].seed)) == outs[1]


@pytest.mark.hub
@pytest.mark.parametrize(("name", "weights"), [(GPT2, "exact"), (SMOL, "exact"), (SMOL, "int4")])
def test_the_laws_on_real_models(load, name, weights):
    prompts = ["Hi", "one, two, three, one, two, three, one, two,", "The sea is cold, and the sea is"]
    params = [seeded(6, temperature=0.7, top_p=0.9), greedy(6, seed=0), seeded(6, top_k=40)]
    plain = load(name, weights=weights, max_batch=1, enable_prefix_caching=False)
    alone = list(map(plain.generate, prompts, params))
    other = load(name, weights=weights, prefill_chunk=9, threads=2, draft="ngram")
    assert other.generate_batch(prompts, params) == alone
    assert [joined(stream) for stream in list(map(other.stream, prompts, params))] == alone
    assert other.stats()["accepted"] and other.stats()["reused_tokens"]
    scores = plain.score_batch([(out.prompt_token_ids, out.token_ids) for out in alone])
    assert [score.logprobs for score in scores] == [out.logprobs for out in alone]
