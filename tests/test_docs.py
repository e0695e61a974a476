"""Runs the Python snippets of each page in order, on the CPU."""

import json
import re
from pathlib import Path

import pytest

from bench.comparisons.adapters import write_adapter
from bench.material import text_config
from lockstep import Engine
from tests.engine.support import QUIET, SMOL
from tests.engine.test_parallel import LOOPBACK, free_port
from tests.extras import needs, require

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[1]
SNIPPETS = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (snippets := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}
NEED_SETUP = {"adapters.md", "chat.md", "lm-eval.md", "ray.md", "server.md", "tensor-parallel.md"}


@pytest.fixture
def run(monkeypatch):
    load = Engine.load
    monkeypatch.setattr(Engine, "load", lambda model, **options: load(model, **QUIET | options | {"device": "cpu"}))

    def run(page, old="", new="", **variables):
        exec(compile("\n".join(SNIPPETS[page]).replace(old, new), page, "exec"), variables)
        return variables

    return run


@pytest.mark.parametrize("page", sorted(SNIPPETS.keys() - NEED_SETUP))
def test_page(run, page, capsys):
    if page == "decoding.md":
        require("constrained")
    run(page)
    assert capsys.readouterr().out.strip()


@needs("chat")
@needs("constrained")
@pytest.mark.filterwarnings("ignore:this model's chat template has no place")
def test_chat_page_on_a_smaller_model(run):
    page = run("chat.md", "HuggingFaceTB/SmolLM3-3B", SMOL)
    assert page["result"].startswith("It is 06:00")


def test_adapters_page(run, tmp_path):
    folder = write_adapter(text_config("135M"), tmp_path / "adapter", seed=0)
    page = run("adapters.md", "checkpoints/pirate", str(folder))
    assert page["score"].total != page["engine"].score("The sea is", " cold").total


@needs("serve")
def test_server_page(run):
    pytest.importorskip("openai", reason="needs the openai client")
    from bench.soak import serving

    with serving(["--model", SMOL, "--device", "cpu", "--max-seq-len", "64"]) as (_, url):
        assert run("server.md", "http://127.0.0.1:8000", url)["reply"].choices[0].message.content


def test_tensor_parallel_page_as_one_rank(run, monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": free_port(), "RANK": "0", "WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    page = run("tensor-parallel.md")
    expected = -page["logits"].log_softmax(1)[[0, 1], page["target"]]
    assert page["out"].text and page["loss"].allclose(expected)


@needs("ray")
def test_ray_page(run, capsys):
    run("ray.md", "workers=", 'device="cpu", workers=')
    assert capsys.readouterr().out.split()[-1] == "1"  # Paris


@needs("eval")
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
    page = run("lm-eval.md", "tasks=", "task_manager=manager, bootstrap_iters=0, tasks=", manager=manager)
    assert page["results"]["results"]["hellaswag"]["acc,none"] == 1
