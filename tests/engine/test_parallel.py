"""Tensor parallelism with real processes on loopback, against one process that holds the whole model."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from lockstep import save_quantized, vocab_parallel_cross_entropy
from lockstep.engine.parallel import joining
from lockstep.models.checkpoint.folder import open_folder
from lockstep.models.decoder import build_decoder
from lockstep.models.inventory import architecture_of
from lockstep.models.layers.builder import Storage
from lockstep.models.sharding.shard import Shard
from lockstep.support.cores import usable_cores
from tests.adapters import UNEVEN, linear_modules
from tests.checkpoints import TRANSFORMERS_4
from tests.engine import parallel_programs as programs
from tests.engine.parallel_programs import PROMPT, basics, load, plain, seeded
from tests.extras import require

ROOT = Path(__file__).parents[2]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = 240  # Seconds, after which ranks count as hung.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch(size, program, output, *arguments):
    """Each rank's exit status, standard output and standard error. Nothing supervises the ranks."""
    command = [sys.executable, "-m", programs.__name__, program, output, *arguments]
    environment = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(size)}
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}, **options) for rank in range(size)]
    try:
        printed = [rank.communicate(timeout=PATIENCE) for rank in ranks]
        return [(rank.returncode, *streams) for rank, streams in zip(ranks, printed, strict=True)]
    finally:
        for rank in ranks:
            rank.kill()


def results_of_two(program, output, *arguments):
    ended = launch(2, program, output, *arguments)
    assert [status for status, _, _ in ended] == [0, 0], "\n".join(errors for _, _, errors in ended)
    assert "lockstep:" not in ended[1][2]
    return [torch.load(output / f"{rank}.pt") for rank in range(2)]


def assert_close(actual, expected, tolerance, where=""):
    """Floats within `tolerance`, and all else equal."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, tolerance, f"{where}/{index}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=lambda text: f"{where}: {text}")
    elif isinstance(expected, float):
        relative = tolerance if where.endswith("perplexity/perplexity") and expected > 100 else 0
        assert actual == pytest.approx(expected, abs=tolerance, rel=relative), where
    else:
        assert actual == expected, where


def test_the_ranks_share_out_an_adapter_as_they_do_its_modules(tiny, lora, tmp_path):
    llama, hybrid = tiny("llama", vocab_size=321, intermediate_size=97), tiny("qwen3_5_moe")
    pairs = [llama, lora(llama, **UNEVEN), hybrid, lora(hybrid, target_modules=linear_modules(hybrid.model))]
    models = ",".join(str(each.folder) for each in pairs)
    first, second = results_of_two("adapted", tmp_path, models)
    assert first == second
    assert_close(first, programs.adapted(models, load), 1e-4)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """Neither the Llama's vocabulary nor its feed-forward network divides."""
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
    llama, quantised = tiny("llama", vocab_size=321, intermediate_size=97, **options), tmp_path_factory.mktemp("int4")
    # Each rank's share of this one is whole groups of quantised columns. That of the other is not.
    wide = tiny("llama", vocab_size=321, intermediate_size=161, head_dim=32, **options)
    shutil.copytree(wide.folder, quantised / "wide")
    save_quantized(wide.folder, quantised / "saved", weights="int4")
    save_quantized(llama.folder, quantised / "narrow", weights="int8")
    if TRANSFORMERS_4:
        return llama.folder, tiny("gemma2").folder, quantised, tiny("gemma2").folder
    mixture = tiny(
        "qwen3_5_moe", linear_value_head_dim=32, moe_intermediate_size=128, shared_expert_intermediate_size=128
    )
    save_quantized(mixture.folder, experts := tmp_path_factory.mktemp("experts"), weights="int8")
    recent = [tiny(family).folder for family in programs.SPLIT_FAMILIES]
    return llama.folder, tiny("gemma2").folder, quantised, tiny("lfm2").folder, *recent, experts


@pytest.fixture(scope="module")
def ranks(folders, tmp_path_factory):
    return results_of_two("tiny_models", tmp_path_factory.mktemp("ranks"), *folders)


@pytest.mark.hub
def test_two_ranks_under_torchrun_give_the_results_of_one_with_half_its_weights(tmp_path):
    model = "openai-community/gpt2"
    with load(model) as engine:
        expected, whole = basics(engine), engine.stats()["weight_bytes"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", programs.__name__, "real_model", tmp_path, model]
    subprocess.run(command, env=os.environ | LOOPBACK, cwd=ROOT, check=True, timeout=PATIENCE)
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        stats, resident = results.pop("stats"), results.pop("resident")
        assert_close(results, expected, 1e-3)
        assert results["perplexity"]["perplexity"] == pytest.approx(expected["perplexity"]["perplexity"], abs=1e-3)
        assert (stats["rank"], stats["ranks"], stats["threads"]) == (rank, 2, max(1, usable_cores() // 2))
        assert 0.5 < stats["weight_bytes"] / whole < 0.51
        assert resident < 0.75 * whole  # With the tokenizer, and whatever loading left behind.


@pytest.mark.parametrize("case", programs.cases([Path()] * (4 if TRANSFORMERS_4 else 10)))
def test_features_and_formats_match_one_rank(ranks, folders, case):
    if case == "regex":
        require("constrained")
    model, options, run = programs.cases(folders)[case]
    with load(model, **options) as engine:
        assert_close(ranks[0][case], run(engine), 1e-3)
    assert_close(ranks[1][case], ranks[0][case], 0)


@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_a_saved_model_is_split_without_being_rounded_again(ranks, folders, kind):
    """The last bit of a sum over ranks can round an activation the other way, which short texts mostly escape."""
    with load(programs.saved_models(folders)[kind]) as engine:
        errors = (torch.tensor(ranks[0][f"saved {kind}"]) - torch.tensor(programs.short_scores(engine))).abs()
    assert (errors < 1e-5).sum() >= 0.9 * len(errors)


def test_a_share_that_begins_within_a_group_is_rounded_anew(ranks, folders):
    with load(folders[0]) as exact, load(folders[2] / "narrow") as whole:
        expected, rounded = (torch.tensor(programs.short_scores(engine)) for engine in (exact, whole))
    for found in ranks[0]["cut groups"]:  # Rounding twice adds an error that is like the first.
        assert (torch.tensor(found) - expected).norm() < 2 * (rounded - expected).norm()


def test_ranks_agree_although_calls_reach_them_at_different_moments(ranks, folders):
    first, second = (results["out of step"] for results in ranks)
    assert first == second
    assert [first[name]["finish_reason"] for name in ("cancelled", "timeout")] == ["cancelled", "timeout"]
    assert first["own sums"] == [2 * turn + 1 for turn in range(20)]
    with load(folders[0]) as engine:
        assert_close(first["joined"], plain(engine.generate("The tea", seeded())), 1e-3)
        assert_close(first["beside"], plain(engine.generate(PROMPT, seeded())), 1e-3)
        assert_close(first["unseeded"], plain(engine.generate(PROMPT, seeded(seed=first["unseeded"]["seed"]))), 1e-3)


def test_ranks_step_ahead_with_filters_and_edits(ranks):
    actual, expected, guessed = ranks[0]["ahead"]
    assert actual == expected == ranks[1]["ahead"][0] and guessed == 4 * 11


def test_plain_sampling_and_scoring_gather_no_logits(ranks):
    assert ranks[0]["exchanged"] == {"sampling": 5, "scoring": 3 * 5, "top_k": 161}


def test_ranks_that_part_ways_get_errors(ranks):
    assert all("the ranks disagree" in results["other prompts"] for results in ranks)
    assert "rank 1 has closed its engine" in ranks[0]["closed early"]
    assert "max_seq_len" in ranks[1]["failed to load"]
    assert "another rank has failed or gone" in ranks[0]["failed to load"]


def test_the_split_loss_and_its_gradient_are_pytorchs(ranks):
    logits, target = programs.loss_inputs()
    expected = functional.cross_entropy(logits.requires_grad_().transpose(1, 2), target, reduction="none")
    expected.sum().backward()
    losses, gradients, errors = zip(*(results["loss"] for results in ranks), strict=True)
    for loss in (*losses, vocab_parallel_cross_entropy(logits, target)):
        torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.cat(gradients, dim=2), logits.grad)
    assert all("outside the vocabulary of 11" in error for error in errors)


def test_the_loss_checks_its_arguments():
    logits, target = programs.loss_inputs()
    with pytest.raises(ValueError, match="target's shape"):
        vocab_parallel_cross_entropy(logits, target[0])
    with pytest.raises(TypeError, match="token ids"):
        vocab_parallel_cross_entropy(logits, target.float())


@pytest.mark.parametrize("mode", ["replay", "aot"])
def test_a_compiled_step_holds_the_collectives(tiny, tmp_path, mode):
    for results in results_of_two("compiled", tmp_path, tiny("gpt2", n_layer=1).folder, mode):
        assert (results["mode"], results["default group"]) == (mode, False)
        assert results["compiled"] == results["eager"]


def test_a_killed_rank_makes_the_others_exit_with_an_error(tiny, tmp_path):
    model = tiny("llama", num_attention_heads=6, num_key_value_heads=3, head_dim=16, hidden_size=48).folder
    with load(model) as engine:
        expected = engine.generate(PROMPT, seeded()).token_ids
    statuses, printed, errors = zip(*launch(3, "killed", tmp_path, model), strict=True)
    assert printed == (f"{expected}\n",) * 3, errors
    assert statuses == (1, 1, -signal.SIGKILL)
    assert all("another rank has failed or gone" in text for text in errors[:2])


@pytest.mark.parametrize(("weights", "size", "sizes"), [("fp32", 4, "1, 2, 3, 6"), ("q8_0", 2, "1, 3")])
def test_heads_that_do_not_divide_list_the_sizes_that_work(tiny, weights, size, sizes):
    model = tiny("llama", num_attention_heads=12, num_key_value_heads=6, hidden_size=96).folder
    config = architecture_of(open_folder(model)).config
    with pytest.raises(ValueError, match=f"over {size} ranks: the sizes that work are {sizes}$"):
        build_decoder(config, Storage("reference", weights), Shard(0, size))


def test_without_torchrun_the_error_says_how_to_start(tiny, monkeypatch):
    monkeypatch.setattr(joining, "_meet", joining._meet.__wrapped__)  # An earlier test may have made this one a rank.
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ValueError, match="torchrun --nproc-per-node"):
        load(tiny("llama").folder, tensor_parallel=True)
