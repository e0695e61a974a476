"""The five laws of exactness. One that breaks fails the stage."""

from collections.abc import Iterator, Sequence
from functools import partial

from bench.gpu_check.drafts import drafting_freely
from bench.gpu_check.records import Row
from bench.gpu_check.setting import Setting
from lockstep import Completion, Engine, SamplingParams, Score


def check(setting: Setting, shape: str) -> Iterator[Row]:
    for weights in setting.size(("bf16", "int4"), ("int4" if shape == "mixture" else "bf16",)):
        for row in _check_laws(setting, shape, weights):
            yield row | {
                "shape": shape,
                "weights": weights,
                "check": f"{weights}, {row['law']}",
                "passed": row["holds"],
            }


def _check_laws(setting: Setting, shape: str, weights: str) -> Iterator[Row]:
    """One request decodes across the end of a span of keys, and the longest prompt takes two chunks."""
    load = partial(setting.engine, setting.checkpoint(shape, weights), max_batch=4, max_seq_len=1024, prefill_chunk=512)
    stem, new = setting.prompt(700), setting.size(24, 2)
    sampled = partial(SamplingParams, max_tokens=new, top_p=setting.size(0.9, 1.0), ignore_eos=True)
    # The last request repeats itself, so that it has n-gram drafts.
    prompts = [stem[:length] for length in setting.size((3, 250, 700), (3,))] + [[5] * 4]
    params = [sampled(seed=seed) for seed in range(len(prompts) - 1)]
    params.append(SamplingParams(max_tokens=new + 1, seed=0, logit_bias={5: 30}, ignore_eos=True))
    requests = list(zip(prompts, params, strict=True))

    with load() as engine:
        alone = [_forgetting(engine).generate(*request) for request in requests]
        yield _compare("batched = alone", _forgetting(engine).generate_batch(prompts, params), alone)
        streamed = [list(_forgetting(engine).stream(*request))[-1].completion for request in requests]
        yield _compare("streamed = whole", streamed, alone)
        scores = [_forgetting(engine).score(out.prompt_token_ids, out.token_ids) for out in alone]
        yield _compare("generated = scored", scores, alone)
        engine.generate_batch(prompts, SamplingParams(max_tokens=1, seed=9))
        yield _compare("used = fresh", [engine.generate(*request) for request in requests], alone)
        _require(engine, "reused_tokens")
    with drafting_freely(), load(draft="ngram") as engine:
        yield _compare("drafted = plain", [_forgetting(engine).generate(*request) for request in requests], alone)
        _require(engine, "accepted")


def _forgetting(engine: Engine) -> Engine:
    """Without the prefixes of earlier requests, so that each law is put to the test by itself."""
    engine.reset_prefix_cache()
    return engine


def _require(engine: Engine, count: str) -> None:
    if not engine.stats()[count]:
        raise RuntimeError(f"a law was not put to the test: {count} is 0")


def _compare(law: str, actual: Sequence[Completion | Score], expected: Sequence[Completion]) -> Row:
    """The difference is the largest in a log-probability, up to where the tokens part."""
    differences, same_tokens = [0.0], True
    for out, other in zip(actual, expected, strict=True):
        if error := getattr(out, "error", None):
            raise error
        same_tokens &= out.token_ids == other.token_ids
        for index, (token, expected_token) in enumerate(zip(out.token_ids, other.token_ids, strict=True)):
            if token != expected_token:
                break
            differences.append(abs(out.logprobs[index] - other.logprobs[index]))
    difference = max(differences)
    return {"law": law, "holds": same_tokens and not difference, "same_tokens": same_tokens, "difference": difference}
