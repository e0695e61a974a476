"""Pins a release: writes `tests/fixtures/released/VERSION`, which the tests in this folder then find by themselves.

The fixtures must come from the release's own code, never from the working tree. Those of 0.1.0 were made from the
repository's root, with the `dev` extra installed, by these commands:

    release=$(mktemp -d)
    git archive 397d943 lockstep examples docs README.md | tar -x -C "$release"
    PYTHONPATH="$release:." python -P -m tests.released.pin

To pin a later release, add its new request fields and kinds of job to the tables below, and name its commit instead.
A pinned folder is never made again or edited, except to delete the line of a promise that is withdrawn on purpose.

    surface/   has the names, signatures, flags, keys and metrics, and requests with the keys of their replies.
    models/    has tiny random models as `lockstep quantize` saved them, each with its `expected.json`.
    jobs/      has each batch job's arguments, input and whole output, and that output as a kill would leave it.
    programs/  has each example, and the Python snippets of each page. `test_examples.py` and `test_docs.py` run them.
               Their names end in `.txt`, so that no formatter or linter touches them.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

import lockstep
from tests.checkpoints import write_tiny
from tests.released import surface
from tests.released.programs import programs_in
from tests.released.support import (
    FIXTURES,
    QUICK,
    any_model,
    load_flags,
    metrics,
    reply_keys,
    request,
    run,
    serving,
)

MESSAGES = [{"role": "user", "content": "Is the sea cold?"}]
SCORED = [
    ("The sea is", " cold and green, and the computer is not. It keeps the water of the tea warmer than the sea."),
    ("Café ☕:", " 0123456789, then QUICK brown foxes jump over lazy dogs; why? Nobody knows (yet)!"),
    (MESSAGES, " It is colder in winter,\n\nand greener in spring."),
]

TEXT, CHAT = "POST /v1/completions", "POST /v1/chat/completions"
_PROMPTS = {TEXT: {"prompt": "The sea"}, CHAT: {"messages": MESSAGES}}
_SCHEMA = {"type": "boolean"}
_SHARED_FIELDS = [
    {"model": "org/tiny", "n": 2, "user": "ada", "return_token_ids": True},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.05, "logit_bias": {"5": -100}},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2},
    {"stop": ["never"], "stop_token_ids": [7], "min_tokens": 1, "truncate_prompt_tokens": 2},
    {"stop": "never", "response_format": {"type": "text"}},
    {"stream": True, "stream_options": {"include_usage": True, "include_obfuscation": False}},
    {"response_format": {"type": "json_object"}},
    {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "description": "Yes or no.", "schema": _SCHEMA, "strict": True},
        }
    },
    {"structured_outputs": {"json": _SCHEMA}},
    {"structured_outputs": {"regex": "[0-9]+"}},
]
_NO_TOOLS = {key: [] for key in ("tool_calls", "function_call", "audio", "refusal", "annotations")}
_OWN_FIELDS = {
    TEXT: [
        {"logprobs": 2, "echo": True, "best_of": 1, "suffix": ""},
        {"prompt": [1, 2]},
        {"prompt": ["The sea", [1, 2]]},
    ],
    CHAT: [
        {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 2},
        {"metadata": {"team": "a"}, "prompt_cache_key": "a", "safety_identifier": "a"},
        {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "functions": [], "function_call": "none"},
        {"modalities": ["text"], "reasoning_effort": "none", "service_tier": "auto", "store": False},
        {"verbosity": "medium", "audio": None, "prediction": None, "web_search_options": None},
        {
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "developer", "content": "Be kind."},
                {"role": "assistant", "content": "Hi.", **_NO_TOOLS},
                {"role": "user", "content": [{"type": "text", "text": "Hi."}], "name": "ada"},
            ]
        },
    ],
}
REQUESTS = [
    *((f"GET {path}", None) for path in ("/health", "/v1/models", "/v1/models/org/tiny", "/v1/models/other")),
    *(
        (route, prompt | {"max_tokens": 2, "seed": 1, "ignore_eos": True} | fields)
        for route, prompt in _PROMPTS.items()
        for fields in (*_SHARED_FIELDS, *_OWN_FIELDS[route], {"no_such_field": 1})
    ),
]

# Every input ends with two good rows, and the kill comes while the first of them is being written.
_PROMPT_ROWS = [
    {"id": 1, "prompt": "The sea is"},
    {"id": "é\u2028☕", "messages": MESSAGES, "seed": 7},
    {"prompt": [1, 2, 3], "sampling_params": {"max_tokens": 2}, "text": "hidden", "input_text": "taken", "score": 1.5},
    {"id": 4},
    '{"prompt": not JSON',
    "",
    {"id": 6, "prompt": "It is", "text": "hidden"},
    {"id": 7, "messages": MESSAGES},
]
_SCORE_ROWS = [
    {"id": 1, "context": "The sea is", "continuation": " cold", "total": "hidden"},
    {"id": 2, "messages": MESSAGES, "choices": [" Yes", " No"], "seed": 3},
    {"id": 3, "context": "The sea is"},
    {"id": 4, "prompt": [1, 2], "continuation": [3, 4]},
    {"id": 5, "context": "The tea is", "continuation": " green and cold"},
    {"id": 6, "context": "It is", "choices": [" water", " the sea"]},
]
_LINES = ["The sea is", "Café ☕", "", "It is", "The tea"]
_GENERATE = ["generate", "--seed=1", "--max-tokens=3"]
JOBS = {
    "generate": ([*_GENERATE, "--top-logprobs=1"], "input.jsonl", _PROMPT_ROWS),
    "generate-text": ([*_GENERATE, "--chat", "--input-format=text"], "input.txt", _LINES),
    "generate-samples": ([*_GENERATE, "-n", "2", "--input-format=auto"], "input.txt", _LINES),
    "generate-beams": ([*_GENERATE, "--beams=2"], "input.txt", _LINES),
    "score": (["score", "--top-logprobs=1", "--input-format=jsonl"], "input.jsonl", _SCORE_ROWS),
}


def write_lines(path, lines):
    """Write each string as it is, and anything else as one line of JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines).encode())


def succeed(*arguments):
    status, printed = run(*arguments)
    assert status == 0, printed


def pin_models(release):
    """GPT-2 adds biases, a position table, transposed and tied matrices, and rows that end inside a group."""
    for family in ("llama", "gpt2"):
        with tempfile.TemporaryDirectory() as source:
            write_tiny(family, source, dtype=torch.bfloat16)
            for weights in ("int8", "int4"):
                folder = release / "models" / f"{family}-{weights}"
                succeed("quantize", "--model", source, "--weights", weights, "--output", folder)
                with lockstep.Engine.load(folder, backend="cpu", **QUICK) as engine:
                    scores = [
                        {
                            "context": context,
                            "continuation": continuation,
                            "context_ids": engine.encode(context),
                            "token_ids": score.token_ids,
                            "logprobs": [round(logprob, 5) for logprob in score.logprobs],
                        }
                        for (context, continuation), score in zip(SCORED, engine.score_batch(SCORED), strict=True)
                    ]
                write_lines(folder / "expected.json", [{"weights": weights, "scores": scores}])


def pin_surface(release):
    folder, model = release / "surface", any_model(release)
    write_lines(folder / "python.txt", surface.describe_python(model))
    write_lines(folder / "ray.txt", surface.describe_ray())
    write_lines(folder / "harness.txt", surface.describe_harness())
    write_lines(folder / "cli.txt", surface.describe_cli())
    with serving(model) as port:
        exchanges = []
        for route, body in REQUESTS:
            status, text = request(port, route, body)
            assert (status != 200) == (route.endswith("other") or "no_such_field" in (body or ())), text
            exchanges.append(
                {"route": route, "body": body, "status": status, "keys": " ".join(sorted(reply_keys(text)))}
            )
        write_lines(folder / "requests.jsonl", exchanges)
        write_lines(folder / "metrics.txt", sorted(metrics(port)))


def pin_jobs(release):
    for name, (arguments, input_name, rows) in JOBS.items():
        folder = release / "jobs" / name
        write_lines(folder / input_name, rows)
        write_lines(folder / "job.json", [{"arguments": arguments, "input": input_name}])
        output = folder / "output.jsonl"
        succeed(*arguments, *load_flags(any_model(release)), "--input", folder / input_name, "--output", output)
        # The output is cut where it lies, so that anything which a release writes beside it stays with it.
        *finished, torn, _ = lines = output.read_bytes().splitlines(keepends=True)
        (folder / "whole.jsonl").write_bytes(b"".join(lines))
        output.write_bytes(b"".join(finished) + torn[:25])


def pin_programs(release, tree):
    (release / "programs").mkdir(parents=True)
    for name, source in programs_in(tree).items():
        (release / "programs" / f"{name}.txt").write_bytes(source.encode())


def main():
    tree = Path(lockstep.__file__).resolve().parents[1]
    if tree.is_relative_to(Path(__file__).resolve().parents[2]):
        sys.exit("lockstep was imported from the working tree: put the release first on PYTHONPATH, and pass -P")
    release = FIXTURES / lockstep.__version__
    if release.exists():
        sys.exit(f"{lockstep.__version__} is pinned already")
    print(f"Pinning {lockstep.__version__} from {lockstep.__file__}")
    pin_programs(release, tree)
    pin_models(release)
    pin_surface(release)
    pin_jobs(release)


if __name__ == "__main__":
    main()
