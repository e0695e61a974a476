"""A long request of any kind ends after a bounded number of later ones, of any kind."""

import pytest

from lockstep import BeamSearch
from tests.engine.support import greedy, random_ids
from tests.engine.test_scheduling import finishing_order

KINDS = {
    "prompt": lambda engine, ids: engine.submit(ids, greedy(1))[0],
    "samples": lambda engine, ids: engine.submit(ids, greedy(2), n=3)[-1],
    "beams": lambda engine, ids: engine.submit_search(ids, greedy(2), BeamSearch(3)),
    "score": lambda engine, ids: engine.submit_choices(ids[:20], [ids[20:]]),
    "choices": lambda engine, ids: engine.submit_choices(ids, [[1, 2], [3, 4], [5, 6]]),
}


@pytest.mark.parametrize(
    ("first", "later"),
    [
        *(("prompt", kind) for kind in ("samples", "beams", "choices")),
        *((kind, "prompt") for kind in ("samples", "beams", "score", "choices")),
    ],
)
def test_more_later_requests_do_not_delay_a_long_one(load, tiny, first, later):
    def place_among(requests):
        engine = load(tiny(max_position_embeddings=512), prefill_chunk=32)
        others = [lambda seed=seed: KINDS[later](engine, random_ids(25, seed + 1)) for seed in range(requests)]
        return finishing_order(engine, [lambda: KINDS[first](engine, random_ids(250)), *others]).index(0)

    assert place_among(30) == place_among(60)
