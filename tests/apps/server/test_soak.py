from functools import partial

import pytest

from lockstep import Engine
from tests.extras import require

require("serve")

from bench import soak


@pytest.mark.parametrize(("family", "pool"), [("llama", ""), ("qwen3_5", "--pool-share 0.25")])
def test_a_short_soak(tiny, monkeypatch, family, pool):
    """Through the real command, which SIGTERM must end with status 0."""
    monkeypatch.setattr(Engine, "load", partial(Engine.load, device="cpu"))
    monkeypatch.setattr(soak, "serving", lambda flags, serving=soak.serving: serving([*flags, "--device=cpu"]))
    flags = f"--model {tiny(family).folder} --threads 1 --seconds 30 --requests 5 --cases 24 {pool}"
    tally = soak.soak(soak.parse(flags.split()))
    assert tally.faults == []
    assert tally.outcomes["finished"] >= 64
    assert tally.outcomes["cancelled"] + tally.outcomes["dropped"] > 0
