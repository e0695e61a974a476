"""Recording a step. test_step_modes.py compares a replay with the other modes, and the laws hold it to its bits."""

import pytest
import torch

from lockstep import Engine, SamplingParams
from lockstep.engine.runner.passes import Buffers, Pass
from lockstep.engine.runner.recording import record
from lockstep.engine.runner.replay import Replay
from lockstep.engine.runner.step import Step
from lockstep.kernels.cpu.loading import load_kernels
from lockstep.kernels.ops.lookup import select
from lockstep.models.inputs import Size
from lockstep.models.sharding.embedding import own_rows
from tests.checkpoints import FAMILIES


def recording_of(engine, size):
    buffers = Buffers(size, torch.device("cpu"))
    buffers.load(Pass.filler(size))
    return record(Step(engine._runtime.model, engine._runtime.cache.tensors), buffers.tensors)


@pytest.mark.parametrize("weights", ["exact", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_all_cpp_calls_and_the_same_ones_at_any_size(tiny, family, weights):
    with Engine.load(tiny(family).folder, compile="replay", weights=weights) as engine:
        empty, full = (recording_of(engine, size) for size in (Size(0, 0, 0), Size(7, 5, 3)))
        assert empty == full
        assert all(call.is_native for call in empty.calls)


def test_a_draft_model_is_replayed_too(tiny, monkeypatch):
    folder, params = tiny().folder, SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
    with Engine.load(folder, compile="eager", device="cpu") as plain:
        expected = plain.generate([1, 2], params)
    with Engine.load(folder, compile="replay", draft=folder, draft_weights="int8") as engine:
        monkeypatch.setattr(Step, "forward", lambda *_: pytest.fail("a pass ran eagerly"))
        assert engine.generate([1, 2], params) == expected
        assert engine.stats()["accepted"] > 0


@pytest.mark.parametrize(
    ("step", "name"), [(lambda x: x + 1, "add"), (torch.tanh, "tanh"), (len, "__len__"), (lambda x: x.T, r"\.T")]
)
def test_what_cannot_be_replayed_is_an_error_that_names_it(step, name):
    with pytest.raises(RuntimeError, match=f"only Lockstep's operators, and this one calls .*{name}"):
        record(step, [torch.ones(2, 2)])


def test_operators_in_python_run_between_the_programs():
    def step(x, ids):
        first = select(x, own_rows(ids, 2, 3), backend="cpu")
        twice = own_rows(own_rows(ids, 1, 9), 1, 2)
        return select(select(first, twice, backend="cpu"), twice, backend="cpu"), twice, first

    load_kernels()
    recording = record(step, [torch.ones(0, 4), torch.ones(0, dtype=torch.int64)])
    inputs = torch.arange(20.0).view(5, 4), torch.tensor([7, 0, 3])
    for outputs in 1, 2, 3:
        torch.testing.assert_close(Replay(recording.only(outputs))(inputs), step(*inputs)[:outputs], atol=0, rtol=0)
