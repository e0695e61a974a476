import dataclasses
import inspect
import os
import re
import subprocess
from io import BytesIO, StringIO, TextIOWrapper

import pytest
import torch

from lockstep import BeamSearch, Engine, SamplingParams
from lockstep.apps.cli import main
from lockstep.apps.cli.console import show, show_json
from lockstep.apps.cli.groups import flags_of
from lockstep.apps.cli.options import LoadFlags
from lockstep.apps.cli.sampling import SamplingFlags
from tests.apps.commands import QUICK, on, run, spawn, strict_json
from tests.extras import needs

SHORT = "--max-tokens", 12, "--seed", 3
PARAMS = SamplingParams(max_tokens=12, seed=3)


def test_greedy_text_is_that_of_transformers(tiny, model, engine):
    prompt = engine.encode("The sea is")
    expected = tiny().model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0, len(prompt) :]
    outcome = run("generate", *model, "--temperature", 0, "--max-tokens", 9, "The sea is")
    assert outcome.out == engine.decode(expected.tolist(), skip_special_tokens=True) + "\n"
    assert re.fullmatch(
        r"lockstep: 9 tokens \(length\), [\d.]+ tokens/s, .*compile eager, backend cpu.*\n", outcome.err
    )


def test_every_load_argument_is_a_flag_with_the_same_default():
    defaults = {name: parameter.default for name, parameter in inspect.signature(Engine.load).parameters.items()}
    assert LoadFlags().arguments() == defaults | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def test_every_sampling_field_is_a_flag_with_the_same_default():
    missing = SamplingParams.__dataclass_fields__.keys() - {flag.name for flag in flags_of(SamplingFlags)}
    missing.remove("adapter")  # A command loads one adapter at most, which serves all its requests.
    assert {name for name in missing if not name.startswith("return_")} == {"logits_processors", "stopping_criteria"}
    assert SamplingFlags().params() == SamplingParams()


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--top-k 5 --top-p 0.8 --min-p 0.1", {"top_k": 5, "top_p": 0.8, "min_p": 0.1}),
        ("--logit-bias 7=9 --logit-bias 8=9.5", {"logit_bias": {7: 9, 8: 9.5}}),
        ("--logit-bias 7=99 --stop-token-ids 6,7", {"logit_bias": {7: 99}, "stop_token_ids": [6, 7]}),
        ("--logit-bias 7=99 --stop-sequences 7,7", {"logit_bias": {7: 99}, "stop_sequences": [[7, 7]]}),
        pytest.param("--regex a{3}bc+ --stop b", {"regex": "a{3}bc+", "stop": "b"}, marks=needs("constrained")),
        pytest.param(
            '--json-schema {"type":"boolean"}', {"json_schema": {"type": "boolean"}}, marks=needs("constrained")
        ),
        ("--dola-layers 0,1 --repetition-penalty 1.3", {"dola_layers": [0, 1], "repetition_penalty": 1.3}),
        ("--draft ngram --no-enable-prefix-caching", {}),
    ],
)
def test_flags_reach_the_engine(model, engine, flags, changes):
    expected = engine.generate("The sea", dataclasses.replace(PARAMS, **changes))
    [row] = run("generate", *model, *SHORT, "--json", *flags.split(), "The sea").rows
    assert (row["text"], row["token_ids"], row["logprobs"]) == (expected.text, expected.token_ids, expected.logprobs)


def test_chat_and_system_use_the_template(model, engine):
    [row] = run("generate", *model, *SHORT, "--json", "--chat", "--system", "Be brief", "Hi").rows
    assert engine.decode(row["prompt_token_ids"]) == "<s>system: Be brief</s>user: Hi</s>assistant:"


def test_beams_and_samples(model, engine):
    [row] = run("generate", *model, *SHORT, "--json", "--beams", 3, "--length-penalty", 2, "It").rows
    beams = engine.beam_search("It", PARAMS, 3, length_penalty=2)
    assert [(beam["text"], beam["score"]) for beam in row["completions"]] == [(beam.text, beam.score) for beam in beams]
    samples = engine.generate_batch(["It"], PARAMS, n=3)
    assert run("generate", *model, *SHORT, "-n", 3, "It").out == "".join(f"{sample.text}\n" for sample in samples)


def test_glm_fills_blanks(glm):
    with Engine.load(glm, **QUICK) as engine:
        for flags, prompt, options in [
            (["--fill", "--beams", 2], "The [MASK] is", {"strategy": BeamSearch(2)}),
            (["--task-mask", "--unidirectional"], "The sea", {"task_mask": True, "unidirectional": True}),
        ]:
            [row] = run("generate", *on(glm), *SHORT, "--json", *flags, prompt).rows
            assert row["logprobs"] == engine.fill(prompt, PARAMS, **options).logprobs


@needs("constrained")
def test_prompt_from_a_pipe_and_schema_from_a_file(model, engine, tmp_path):
    (schema := tmp_path / "schéma 1.json").write_text('{"const":\r\n"é"}', encoding="utf-16")
    [row] = run("generate", *model, "--json", "--json-schema", schema, stdin="a\r\nb\r\n".encode("utf-16")).rows
    assert (strict_json(row["text"]), row["prompt_token_ids"]) == ("é", engine.encode("a\nb"))


@needs("constrained")
def test_output_is_not_markup(model):
    assert run("generate", *model, "--regex", r"\[bold\]:smile:\[/x\]", "It").out == "[bold]:smile:[/x]\n"


def test_a_terminal_gets_no_control_characters():
    terminal = type("Terminal", (StringIO,), {"isatty": lambda _: True})()
    show("a\x1b[2J\tb\n", file=terminal)
    assert terminal.getvalue() == "a\\x1b[2J\tb\n\n"


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_json_is_valid_whatever_the_encoding_of_standard_output(model, tmp_path, monkeypatch, encoding):
    (source := tmp_path / "rows.jsonl").write_text('{"prompt": "Café 🦉"}', encoding="utf-8")
    monkeypatch.setattr("sys.stdout", TextIOWrapper(written := BytesIO(), encoding))
    with pytest.raises(SystemExit):
        main(list(map(str, ["generate", *model, *SHORT, "--input", source])))
    assert strict_json(written.getvalue().decode())["prompt"] == "Café 🦉"


def test_json_is_valid_on_a_terminal():
    terminal = type("Terminal", (StringIO,), {"isatty": lambda _: True})()
    show_json(record := {"text": "é\x1b\x7f\x9b"}, terminal)
    assert strict_json(terminal.getvalue()) == record and terminal.getvalue().strip().isprintable()


def test_an_empty_reply_gets_a_hint_at_chat(model, engine):
    silent = "generate", *model, "--logit-bias", f"{engine.tokenizer.eos_token_id}=99"
    assert "--chat" in run(*silent, "Why?").err and "--chat" in run(*silent, "--input", "-", stdin=b"Why?").err
    assert "--chat" not in run(*silent, "--chat", "Why?").err


def test_log_probabilities_of_masked_tokens_are_null(model):
    flags = "--top-k", 1, "--top-logprobs", 2, "--logprobs-mode", "processed"
    [row] = run("generate", *model, *SHORT, "--json", *flags, "It").rows
    assert row["top_logprobs"][0][0] == [row["token_ids"][0], 0]
    assert all(logprob is None for _, logprob in row["top_logprobs"][0][1:])


def test_a_warning_is_one_line(model):
    warning, _ = run("generate", *model, *SHORT, "--dola-layers", "high", "It").err.splitlines()
    assert warning.startswith("lockstep: warning: DoLa")


def test_only_rank_zero_prints(model, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert dataclasses.astuple(run("generate", *model, *SHORT, "It")) == (0, "", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("It --colour", "--colour"),
        ("It --top-k few", "--top-k"),
        ("It --temperature -1", "temperature"),
        ("It --weights int3", "int3"),
        ("It --logit-bias 7", "ID=BIAS"),
        ("It --stop-token-ids a", "--stop-token-ids"),
        pytest.param("It --regex (", "regex", marks=needs("constrained")),
        ("It --json-schema missing.json", "missing.json: No such file"),
        ("It --model /no/such/model", "/no/such/model"),
        ("It --max-seq-len 2", "max_seq_len"),
        ("It --beams 9", "max_batch"),
        ("It --beams 2 -n 2", "cannot be combined"),
        ("It --fill", "GLM"),
        ("It --input rows.txt", "not both"),
        ("It --output out.jsonl", "--output needs --input"),
        ("", "give a prompt"),
        ("--tensor-parallel", "standard input"),
    ],
)
def test_a_mistake_is_one_line(model, arguments, cause):
    run("generate", *model, *arguments.split()).refused(cause)


@pytest.mark.parametrize("command", ["generate", "chat", "score", "perplexity", "quantize"])
def test_help(command):
    assert command in run().out and command in run("-h").out and "model" in run(command, "-h").out


def test_a_closed_pipe_ends_the_process_quietly(model):
    reader, writer = os.pipe()
    os.close(reader)
    with spawn("generate", *model, *SHORT, "It", stdout=writer, stderr=subprocess.PIPE) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait()) == (b"", 141)
