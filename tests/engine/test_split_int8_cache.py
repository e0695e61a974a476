"""An int8 cache under tensor parallelism. Run as a program, this file is one of the two ranks."""

import os
import subprocess
import sys

import torch

from lockstep import Engine
from tests.engine.support import QUIET, random_ids, seeded

INT8 = {"cache_dtype": "int8"}
PAGE_BYTES = 2 * 2 * 16 * (80 + 4)  # A head's page has keys and values for 2 layers, each with 80 levels and a scale.


def measure(folder, **options):
    with Engine.load(folder, **QUIET, **options) as engine:
        logprobs = engine.score([1], random_ids(60)).logprobs
        outs = engine.generate_batch([random_ids(21)], seeded(30), n=4)
        samples = [(out.token_ids, out.logprobs) for out in outs]
        return {"logprobs": torch.tensor(logprobs), "samples": samples} | engine.stats()


def run_rank(folder, output):
    torch.distributed.init_process_group("gloo")
    pools = None, 6 * PAGE_BYTES
    results = [measure(folder, tensor_parallel=True, kv_cache_memory_bytes=size, **INT8) for size in pools]
    torch.save(results, f"{output}/{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()


def test_each_of_two_ranks_rounds_and_keeps_its_own_heads(tiny, tmp_path):
    from tests.engine.test_parallel import LOOPBACK, PATIENCE, ROOT, free_port  # The ranks do without these imports.

    folder = tiny(head_dim=80).folder
    command = [sys.executable, "-m", "tests.engine.test_split_int8_cache", folder, tmp_path]
    environment = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = [subprocess.Popen(command, cwd=ROOT, env=environment | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    whole, unrounded = measure(folder, **INT8), measure(folder)
    rounding = (whole["logprobs"] - unrounded["logprobs"]).norm()
    (roomy, tight), (other, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert (roomy["cache_dtype"], 2 * roomy["kv_cache_memory_bytes"]) == ("int8", whole["kv_cache_memory_bytes"])
    # The last bit of a sum over ranks can round a channel to its neighbouring level.
    assert (roomy["logprobs"] - whole["logprobs"]).norm() < 0.25 * rounding
    assert tight["preempted"] and not roomy["preempted"]
    assert tight["samples"] == roomy["samples"] == other["samples"]


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
