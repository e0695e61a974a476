"""Damage that random choice seldom hits, and proof that the child process notices what it is there to notice."""

import json
import os
import resource
import shutil
import struct
import time

import pytest

from bench.peers.gguf_writer import Conversion, as_type
from tests.checkpoints import update_json
from tests.damage.trials import MEMORY, Failure, observe

SPACED = {"normalizer": {"type": "Prepend", "prepend": "Ġ"}}
STRIPPING = {"type": "Strip", "content": "!", "start": 1, "stop": 7}


def refusal(child, model):
    """The message of the first error, whether it comes at load or later."""
    failure = next(each for each in child.run(observe, {"model": model}).results.values() if isinstance(each, Failure))
    assert failure.kind == "CheckpointError", failure
    return failure.message


def spin():
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 1, resource.RLIM_INFINITY))  # This is sooner.
    while True:
        pass


def test_the_child_reports_a_crash_and_an_endless_loop_and_has_a_cap_on_memory(child):
    assert child.run(resource.getrlimit, resource.RLIMIT_CPU)[0] != resource.RLIM_INFINITY
    for function in os.abort, spin:
        assert child.run(function).results["load"].kind == "death"
    with pytest.raises(MemoryError):
        child.run(bytearray, 2 * MEMORY)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda file: file["model"].update(continuing_subword_prefix="x"), id="an abort"),
        pytest.param(lambda file: file["post_processor"]["special_tokens"].clear(), id="a panic"),
        pytest.param(lambda file: file.update(decoder=STRIPPING), id="a panic in decoding"),
        pytest.param(lambda file: file["model"].update(unk_token="xyz") or file["model"]["vocab"].pop("ð"), id="late"),
        pytest.param(lambda file: file.update(SPACED) or file["model"]["vocab"].update({"!": 2**31}), id="a huge id"),
    ],
)
def test_what_the_tokenizers_library_cannot_take_is_blamed_on_the_file(child, tiny, tmp_path, change):
    path = shutil.copytree(tiny().folder, tmp_path / "model") / "tokenizer.json"
    change(content := json.loads(path.read_bytes()))
    path.write_text(json.dumps(content))
    assert refusal(child, path.parent).startswith(f"{path} is not a valid tokenizer: ")


@pytest.mark.parametrize(
    ("key", "value"),
    [("hidden_size", 2**63), ("vocab_size", 10**18), ("rms_norm_eps", 10**400), ("rms_norm_eps", 1e39)],
    ids=lambda value: str(value)[:20],
)
def test_a_number_that_is_too_large_to_compute_with_is_named(child, tiny, tmp_path, key, value):
    update_json(shutil.copytree(tiny().folder, tmp_path / "model") / "config.json", **{key: value})
    assert refusal(child, tmp_path / "model").startswith(f"config.json: {key} = ")


def test_a_gguf_file_that_has_lost_count_of_its_output_layer_is_not_taken_for_a_tied_model(child, tiny, tmp_path):
    conversion = Conversion(tiny().folder)
    conversion.tensors["output.weight"] = conversion.tensors.pop("output.weight")  # It is now the last one.
    with (path := conversion.write(tmp_path / "model.gguf", as_type("Q8_0"))).open("r+b") as file:
        file.seek(8)
        file.write(struct.pack("<Q", len(conversion.tensors) - 1))
    assert "but its tensors end at byte" in refusal(child, path)
