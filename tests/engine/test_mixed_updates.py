"""An update may hold plain tensors and DTensors side by side."""

import pytest
from torch import distributed
from torch.distributed.tensor import Shard, distribute_tensor

from tests.engine.support import PROMPT, assert_greedy, greedy, seeded
from tests.engine.test_parallel import LOOPBACK


@pytest.fixture
def weights(tiny, monkeypatch):
    """The tensors of another tiny Llama. The first is plain, and every second one is a DTensor on one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        yield [
            (name, distribute_tensor(tensor, mesh, [Shard(0)]) if number % 2 else tensor)
            for number, (name, tensor) in enumerate(tiny(seed=1).model.state_dict().items())
        ]
    finally:
        distributed.destroy_process_group()


def test_a_dtensor_after_a_plain_tensor_is_gathered(engine, tiny, weights):
    engine.update_weights(weights)
    out = engine.generate(PROMPT, greedy())
    assert out.weights_version == 1
    assert_greedy(tiny(seed=1).model, out)


def test_a_dtensor_without_values_is_refused_and_nothing_changes(load, engine, weights):
    plain, (name, sharded), *_ = weights
    with pytest.raises((TypeError, ValueError), match="meta"):
        engine.update_weights([plain, (name, sharded.to("meta"))])
    assert engine.generate(PROMPT, seeded()) == load().generate(PROMPT, seeded())
