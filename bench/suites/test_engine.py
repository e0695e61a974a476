"""One step, and whole requests, on SmolLM2-135M. `-k eager` leaves out the compiled ones."""

from itertools import count

import pytest

from bench.material import HUB_NAMES, passages
from lockstep import Engine, SamplingParams

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module", params=["exact-eager", "exact-aot", "exact-replay", "int8-replay", "int4-replay"])
def engine(request):
    weights, mode = request.param.split("-")
    with Engine.load(HUB_NAMES["135M"], weights=weights, compile=mode, enable_prefix_caching=False) as engine:
        yield engine


def test_step(benchmark, engine):
    """The wait for each chunk of a running stream."""
    benchmark.group = "step"
    with engine.stream(passages("135M", 32)[0], SamplingParams(temperature=0, ignore_eos=True)) as stream:
        chunk = benchmark.pedantic(next, [stream], rounds=100, warmup_rounds=5)
    assert len(chunk.token_ids) == 1


@pytest.mark.parametrize(("batch", "context", "new"), [(1, 32, 32), (8, 32, 32), (1, 512, 1)])
def test_requests(benchmark, engine, batch, context, new):
    params, turns = SamplingParams(max_tokens=new, top_p=0.9, seed=0, ignore_eos=True), count()

    def arguments():
        return (passages("135M", context, batch, next(turns)), params), {}

    benchmark.group = f"{batch} requests of {context} + {new} tokens"
    completions = benchmark.pedantic(engine.generate_batch, setup=arguments, rounds=3, warmup_rounds=1)
    assert [len(completion.token_ids) for completion in completions] == [new] * batch
