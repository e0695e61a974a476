"""Runs the Python snippets of each page in order, on the CPU, as they are today and as each release had them."""

import json

import pytest

from bench.comparisons.adapters import write_adapter
from bench.material import text_config
from lockstep import Engine
from tests.engine.support import QUIET, SMOL
from tests.engine.test_parallel import LOOPBACK, free_port
from tests.extras import needs, require
from tests.released.programs import VERSIONS, each_version

pytestmark = pytest.mark.hub

NEED_SETUP = {"adapters.md", "chat.md", "lm-eval.md", "ray.md", "server.md", "tensor-parallel.md"}
PLAIN = sorted(name for name in VERSIONS.keys() - NEED_SETUP if name.endswith(".md"))


@pytest.fixture
def run(source, monkeypatch):
    load = Engine.load
    monkeypatch.setattr(Engine, "load", lambda model, **options: load(model, **QUIET | options | {"device": "cpu"}))

    def run(old="", new="", **variables):
        exec(compile(source.replace(old, new), "<page>", "exec"), variables)
        return variables

    return run


@each_version(*PLAIN)
def test_page(run, source, capsys):
    if "json_schema=" in source:
        require("constrained")
    run()
    assert capsys.readouterr().out.strip()


@needs("chat")
@needs("constrained")
@pytest.mark.filterwarnings("ignore:this model's chat template has no place")
@each_version("chat.md")
def test_chat_page_on_a_smaller_model(run):
    page = run("HuggingFaceTB/SmolLM3-3B", SMOL)
    assert page["result"].startswith("It is 06:00")


@each_version("adapters.md")
def test_adapters_page(run, tmp_path):
    folder = write_adapter(text_config("135M"), tmp_path / "adapter", seed=0)
    page = run("checkpoints/pirate", str(folder))
    assert page["score"].total != page["engine"].score("The sea is", " cold").total


@needs("serve")
@each_version("server.md")
def test_server_page(run):
    pytest.importorskip("openai", reason="needs the openai client")
    from bench.soak import serving

    with serving(["--model", SMOL, "--device", "cpu", "--threads", "1", "--max-seq-len", "64"]) as (_, url):
        assert run("http://127.0.0.1:8000", url)["reply"].choices[0].message.content


@each_version("tensor-parallel.md")
def test_tensor_parallel_page_as_one_rank(run, monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": free_port(), "RANK": "0", "WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    page = run()
    expected = -page["logits"].log_softmax(1)[[0, 1], page["target"]]
    assert page["out"].text and page["loss"].allclose(expected)


@needs("ray")
@each_version("ray.md")
def test_ray_page(run, capsys):
    run("workers=", 'device="cpu", workers=')
    assert capsys.readouterr().out.split()[-1] == "1"  # Paris


@needs("eval")
@each_version("lm-eval.md")
def test_lm_eval_page_on_a_local_task(run, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    (tmp_path / "data.jsonl").write_text(json.dumps({"text": "The capital of France is"}))
    task = {
        "task": "hellaswag", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path)},
        "doc_to_text": "text", "doc_to_choice": ["Rome", "Paris"], "doc_to_target": 1,
    }  # fmt: skip
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    page = run("tasks=", "task_manager=manager, bootstrap_iters=0, tasks=", manager=manager)
    assert page["results"]["results"]["hellaswag"]["acc,none"] == 1
