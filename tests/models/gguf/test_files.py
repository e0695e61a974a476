"""Finding a file, reading its header, and refusing what is damaged or is no model."""

import struct
import sys

import gguf
import psutil
import pytest
import torch

from bench.peers.gguf_writer import as_type
from lockstep import CheckpointError, Engine, load_model, save_quantized
from lockstep.models.checkpoint.folder import open_checkpoint
from lockstep.models.checkpoint.gguf.header import read_header
from tests.apps.commands import run
from tests.checkpoints import BOS_ID
from tests.engine.support import PROMPT, QUIET, assert_greedy, greedy

HEAD = "lm_head.weight"


def test_the_header_is_what_the_gguf_package_reads(convert, write):
    conversion = convert("lfm2")
    conversion.writer.add_custom_alignment(64)
    kinds = gguf.GGUFValueType
    for kind in set(kinds) - {kinds.STRING, kinds.ARRAY}:
        value = -1.5 if "FLOAT" in kind.name else True if kind == kinds.BOOL else 7 if "U" in kind.name else -7
        conversion.writer.add_key_value(f"one.{kind.name}", value, kind)
        conversion.writer.add_key_value(f"two.{kind.name}", [value, value], kinds.ARRAY, kind)
    conversion.writer.add_array("words", ["", "Ġsea", "海\n"])
    conversion.writer.add_layer_norm_rms_eps(0.25)  # This is exact in float32.
    path = write(conversion, as_type("Q8_0"))
    header, reader = read_header(path), gguf.GGUFReader(path)
    assert header.metadata == {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    assert [(name, own.type, own.start, own.nbytes) for name, own in header.tensors.items()] == [
        (tensor.name, tensor.tensor_type.name, tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors
    ]


def test_an_engine_generates_from_a_file_with_a_file_as_its_draft(tiny, convert, write):
    path, draft = write(convert()), write(convert(), as_type("Q8_0"))
    with Engine.load(path, draft=draft, **QUIET) as engine:
        assert_greedy(tiny().model, engine.generate(PROMPT, greedy()))
        assert engine.stats()["model"] == str(path)


def test_the_tokenizer_and_chat_template_come_from_the_file(tiny, convert, write):
    conversion, vocabulary = convert(), gguf.BpeVocab(tiny().folder)
    writer, tokens = conversion.writer, [token for token, _, _ in vocabulary.all_tokens()]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * BOS_ID + [gguf.TokenType.CONTROL] * 2)
    gguf.SpecialVocab(tiny().folder, load_merges=True).add_to_gguf(writer)
    path, chat = write(conversion), [{"role": "user", "content": "The sea is cold"}]
    with Engine.load(tiny().folder, **QUIET) as engine:
        expected = engine.generate(chat, greedy())
    for model, tokenizer in (path, None), (tiny(tokenizer=False).folder, path):
        with Engine.load(model, tokenizer=tokenizer, **QUIET) as engine:
            reply = engine.generate(chat, greedy())
        assert (reply.prompt_token_ids, reply.text) == (expected.prompt_token_ids, expected.text)
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        Engine.load(path, tokenizer=write(convert()), **QUIET)


def test_generation_settings_come_from_the_metadata(convert, write):
    conversion = convert()
    writer = conversion.writer
    writer.add_token_list(["a", "<s>", "</s>", "<|eot_id|>", "<|end|>", "<b>"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_eom_token_id(5)
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    expected = {"bos_token_id": 1, "eos_token_id": [2, 5, 3, 4], "do_sample": True, "temperature": 0.6, "top_k": 20}
    assert open_checkpoint(write(conversion)).generation_config() == expected


def test_gpt_oss_does_not_stop_at_the_end_of_its_reasoning(convert, write):
    conversion = convert()
    conversion.writer.add_token_list(["<|end|>", "<|return|>", "<|call|>"])
    assert open_checkpoint(write(conversion)).generation_config() == {"eos_token_id": [1, 2]}


def test_a_folder_gives_its_only_model_or_the_one_that_is_asked_for(tiny, convert, write, tmp_path):
    first = write(convert(), tensors_per_file=8)
    (tmp_path / "mmproj-F16.gguf").touch()
    assert open_checkpoint(tmp_path).path == first
    second = write(convert(seed=1))
    assert torch.equal(open_checkpoint(tmp_path, gguf_file=second.name).read(HEAD), tiny(seed=1).model.lm_head.weight)
    with pytest.raises(CheckpointError, match=f"2 GGUF models. Choose one as gguf_file: {first.name}, {second.name}$"):
        load_model(tmp_path)
    with pytest.raises(CheckpointError, match=f"has no file other.gguf: it has {first.name}, {second.name}$"):
        load_model(tmp_path, gguf_file="other.gguf")
    status = run("generate", "--model", tmp_path, "--gguf-file", "other.gguf", "The sea")
    assert "has no file other.gguf" in status.err


def test_a_file_needs_no_suffix(convert, write, tmp_path):
    assert HEAD in open_checkpoint(write(convert()).rename(tmp_path / "sha256-0123"))


def test_mistakes_in_naming_a_file_are_explained(tiny, convert, write, tmp_path, monkeypatch):
    path = write(convert())
    monkeypatch.chdir(tmp_path.parent)
    for missing in "absent.gguf", f"{tmp_path.name}/absent.gguf", tmp_path / "absent.gguf":
        with pytest.raises(CheckpointError, match="there is no file"):
            load_model(missing)
    for model, name, problem in [
        (path, path.name, "is itself a file"),
        (tiny().model, path.name, "already in memory"),
        (tmp_path, str(path), "must name a file inside"),
    ]:
        with pytest.raises(ValueError, match=problem):
            load_model(model, gguf_file=name)
    with pytest.raises(CheckpointError, match="pass the original checkpoint"):
        save_quantized(path, tmp_path / "saved")


def test_any_file_of_a_split_model_loads_all_of_it(tiny, convert, write, tmp_path):
    write(convert(), tensors_per_file=8)
    first, second, third = sorted(tmp_path.iterdir())
    tokens = torch.tensor([PROMPT])
    torch.testing.assert_close(load_model(second)(tokens), tiny().model(tokens).logits, atol=1e-4, rtol=0)
    third.unlink()
    with pytest.raises(CheckpointError, match=f"{third.name} is missing"):
        load_model(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(CheckpointError, match=r"is named as file 3 of 3, but has split\.no = 1"):
        load_model(first)
    with pytest.raises(CheckpointError, match="split model need their own names"):
        load_model(first.rename(tmp_path / "renamed.gguf"))


def patched(offset, layout, value):
    return lambda data: data[:offset] + struct.pack(layout, value) + data[offset + struct.calcsize(layout) :]


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<html>" + data, "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:300], r"truncated or damaged \(it ends inside its header"),
        (lambda data: data[:-40], r"truncated or damaged \(it has \d+ bytes, but tensor \S+ ends at byte"),
        (lambda data: data[:24] + bytes(len(data)), "a name in its header is not text"),
        (patched(4, ">I", 3), "is big-endian"),
        (patched(4, "<I", 1), "has GGUF version 1"),
        (patched(8, "<Q", 1 << 60), f"a list of {1 << 60} items"),
        (patched(16, "<Q", 1 << 40), f"a list of {1 << 40} items"),
        (patched(24, "<Q", 1 << 50), f"a string of {1 << 50} bytes"),
    ],
)
def test_a_damaged_or_foreign_file_is_explained(convert, write, damage, problem):
    path = write(convert())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"{path.name}.*{problem}"):
        load_model(path)


@pytest.mark.parametrize(("field", "value"), [(-1, 0), (-2, gguf.GGMLQuantizationType.BF16)], ids=["offset", "type"])
def test_a_tensor_that_would_be_read_from_the_wrong_bytes_is_refused(convert, write, field, value):
    reader = gguf.GGUFReader(path := write(convert()), "r+")
    next(tensor for tensor in reader.tensors if tensor.name == "blk.1.attn_q.weight").field.parts[field][0] = value
    reader.data.flush()
    with pytest.raises(CheckpointError, match="not aligned with the end of the one before"):
        load_model(path)


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("general.architecture", "clip", r"is a projector for images or sound \(mmproj\)"),
        ("general.type", "adapter", "is a LoRA adapter"),
        ("general.type", "imatrix", "is not a model"),
        ("general.architecture", "mamba", "general.architecture 'mamba' is not one of gemma2, "),
    ],
)
def test_a_file_that_holds_no_model_of_ours_says_what_it_is(convert, write, key, value, problem):
    conversion = convert()
    conversion.writer.add_string(key, value)
    with pytest.raises(CheckpointError, match=problem):
        load_model(write(conversion))


@pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's mappings")
@pytest.mark.parametrize("ggml_type", ["F32", "Q4_0"])
def test_no_page_of_the_file_stays_mapped(convert, write, ggml_type):
    checkpoint = open_checkpoint(path := write(convert(), as_type(ggml_type)))
    model = load_model(checkpoint)
    assert str(path) not in {mapping.path for mapping in psutil.Process().memory_maps()}
    assert model(torch.tensor([PROMPT])).isfinite().all()
