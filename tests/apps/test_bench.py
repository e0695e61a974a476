"""The measuring tools, on tiny models. Nothing here depends on how long anything takes."""

import asyncio
import json
import math
from contextlib import ExitStack, closing, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from bench import costs, material, results, trials, turns
from bench.contest import Contest, share
from bench.peers.gguf_writer import Conversion, as_type, write_f16
from bench.peers.machine import Machine
from bench.turns import Figure, take_turns
from examples.autocomplete import Autocomplete
from lockstep import Engine, SamplingParams, load_model
from lockstep.apps.bench import meters, samplers
from lockstep.apps.bench.bandwidth import read_bandwidth
from lockstep.apps.bench.internals import Shape, open_model
from lockstep.apps.bench.report import as_text
from lockstep.kernels.cpu.loading import allowed_isas
from tests.apps.commands import QUICK, run
from tests.checkpoints import FAMILIES, VOCAB_SIZE, require_transformers_5
from tests.extras import needs

CPU = torch.device("cpu")
SMALL = "--threads", 1, "--rounds", 1, "--max-tokens", 4, "--batch", "1,3", "--context", "5,20"


@needs("plot")
def test_a_config_alone_gives_a_table_json_and_a_plot(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.apps.bench.run.read_bandwidth", lambda device, threads: 4e9)
    checkpoint, output, plot = tiny("gpt2"), tmp_path / "speed.json", tmp_path / "speed.svg"
    outcome = run(
        "bench", "--model", checkpoint.folder / "config.json", *SMALL, "--device", "cpu", "--weights", "fp32",
        "--compile", "eager", "--sampler", "--output", output, "--plot", plot,
    )  # fmt: skip
    assert outcome.status == 0, outcome.err
    report = json.loads(output.read_text())
    assert outcome.out == as_text(report) + "\n"
    assert "fp32, eager, batch 3, context 20" in plot.read_text()
    assert [(row["batch"], row["context"]) for row in report["decoding"]] == [(1, 5), (1, 20), (3, 5), (3, 20)]
    assert [row["filter"] for row in report["sampling"]] == [*samplers.FILTERS] * 2
    share_read = 1 - checkpoint.model.transformer.wpe.weight.numel() / checkpoint.model.num_parameters()
    for row in report["decoding"]:
        read = share_read * row["weight_bytes"]  # With the padding of the kernels' layout, which is read too.
        assert row["bandwidth_share"] == pytest.approx(read * row["tokens_per_second"] / row["batch"] / 4e9)
        assert row["cold_compile_seconds"] is None


@pytest.mark.cuda
def test_on_a_gpu(tiny):
    flags = "--device", "cuda", "--weights", "bf16", "--compile", "reduce-overhead", "--no-cold", "--json"
    [report] = run("bench", "--model", tiny().folder / "config.json", *SMALL, *flags).rows
    assert {row["backend"] for row in report["decoding"]} == {"triton"}
    assert all(row["compiled_ms"] is not None for row in report["sampling"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch", "1,two"], "--batch takes whole numbers"),
        (["--context", "0"], "context must be at least 1"),
        (["--context", "126"], "128 fit"),
        (["--max-tokens", "1"], "max-tokens must be at least 2"),
        (["--threads", "0"], "threads must be"),
        (["--weights", "int8,int3"], "'int3'"),
        (["--compile", "auto"], "'auto'"),
        pytest.param(["--plot", "speed.doc"], "picture's name", marks=needs("plot")),
        (["--output", "kept.json"], "--force"),
        (["--output", "missing/speed.json"], "cannot write"),
        pytest.param(["--output", "speed.svg", "--plot", "speed.svg"], "same file", marks=needs("plot")),
        (["--output", "model/config.json", "--force"], "part of the model"),
    ],
)
def test_mistakes_are_refused_before_measuring(tiny, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept.json").write_text("kept")
    (tmp_path / "model").symlink_to(tiny().folder)
    run("bench", "--model", "model", *SMALL, *flags).refused(cause)
    assert (tmp_path / "kept.json").read_text() == "kept"


def test_a_gguf_file_is_measured_as_a_model_and_not_read_as_a_config(tiny, tmp_path):
    path = Conversion(tiny().folder).write(tmp_path / "model.gguf", as_type("Q8_0"))
    Conversion(tiny("gpt2").folder).write(tmp_path / "other.gguf", as_type("F16"))
    expected = Shape.of(tiny().folder).parameters
    assert Shape.of(path).parameters == Shape.of(tmp_path, gguf_file=path.name).parameters == expected
    assert open_model(path, CPU).entries["lm_head.weight"].format == "q8_0"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("weights", ["exact", "int4"])
def test_random_weights_have_the_size_of_the_real_model(tiny, family, weights):
    checkpoint, config = tiny(family), tiny(family).folder / "config.json"
    # Unlike `num_parameters`, the file also has the learned numbers that transformers keeps as buffers.
    stored = load_file(checkpoint.folder / "model.safetensors")
    assert Shape.of(config).parameters == sum(tensor.numel() for tensor in stored.values())
    random, real = (load_model(open_model(path, CPU, weights), weights=weights) for path in (config, checkpoint.folder))
    assert [(each.shape, each.dtype) for each in random.buffers()] == [
        (each.shape, each.dtype) for each in real.buffers()
    ]
    logits = random(torch.tensor([[1, 2, 3]]))
    assert logits.isfinite().all() and len(logits[0, -1].unique()) > VOCAB_SIZE / 2


def test_the_read_loops_read_all_that_they_count():
    assert read_bandwidth(torch.device("cpu"), threads=3, size=1 << 20) > 0  # It raises if a loop's sum is short.


def test_a_gpu_is_timed_by_events_between_replays_of_a_graph(monkeypatch):
    milliseconds, log = iter([10, 30, 80]), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = next(milliseconds)
            log.append("event")

        def synchronize(self):
            log.append(self.time)

        def elapsed_time(self, end):
            return end.time - self.time

    def capture(run):
        run()
        return lambda: log.append("replay")

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(meters, "CudaRecorder", lambda: SimpleNamespace(capture=capture))
    assert meters.time_calls(lambda: log.append("call"), torch.device("cuda"), 2) == pytest.approx([0.002, 0.005])
    assert log == ["call"] * 10 + ["replay", "event"] * 3 + [80]


@pytest.mark.parametrize("draw", [samplers.race, samplers.multinomial])
@pytest.mark.parametrize(
    ("settings", "kept"), [({}, {0, 1, 2, 3}), ({"top_k": 2}, {1, 3}), ({"top_p": 0.8}, {1, 2, 3})]
)
def test_the_pytorch_samplers_do_the_same_job(draw, settings, kept):
    logits = samplers.TEMPERATURE * torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert set(draw(logits.expand(500, 4), **settings).tolist()) == kept


def test_sides_take_turns_and_the_warm_up_is_dropped(monkeypatch):
    monkeypatch.setattr(turns, "PAUSE", 0)
    calls = []
    sides = {name: lambda turn, name=name: calls.append(name) or f"{name}{turn}" for name in "ab"}
    assert take_turns(sides, 2) == {"a": ["a1", "a2"], "b": ["b1", "b2"]}
    assert "".join(calls) == "abbaab"


def test_a_verdict_rests_on_the_median_of_each_rounds_ratio():
    ours, theirs = [2, 9, 40], [1, 9, 20]  # The ratio of the medians would be 1.
    assert Figure("", "tokens/s", ours, "", theirs, at_least=2).verdict == "met"
    assert Figure("", "ms", ours, "", theirs, at_least=1).verdict == "missed"
    assert Figure("", "MB", ours, "", theirs, at_most=1.5).verdict == "missed"
    assert Figure("", "MB", ours, "", theirs).verdict == ""


@needs("plot")
def test_results_merge_and_render_between_the_markers(tmp_path):
    from bench.render import BEGIN, END, render

    stored, page = tmp_path / "results.json", tmp_path / "page.md"
    for model, speed in (("135M", 1), ("gpt2", 120), ("135M", 150)):
        contest = SimpleNamespace(
            model=model, threads=2, compile="aot", chosen=[], instruction_sets={"Lockstep": "AVX2"}
        )
        results.merge(stored, "decode", contest, [Figure("Decode", "tokens/s", [speed], "peer", [100], 1.3)])
    page.write_text(f"Before\n{BEGIN}\nstale\n{END}\nAfter\n")
    render(stored, page)
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "stale" not in text
    assert [line for line in text.splitlines() if line.startswith("| Decode")] == [
        "| Decode | 135M | 150 tokens/s | peer | 100 tokens/s | 1.50× |",
        "| Decode | gpt2 | 120 tokens/s | peer | 100 tokens/s | 1.20× |",
    ]
    assert "Lockstep AVX2" in text and "Decode, gpt2 / peer" in (tmp_path / "plots" / "decoding.svg").read_text()


def test_figures_of_two_processors_with_one_name_do_not_merge(tmp_path, monkeypatch):
    def merge_on(family):
        fields = {"model name": "AMD EPYC", "cpu family": family, "model": "1"}
        monkeypatch.setattr(meters, "_system_field", lambda file, name: fields.get(name))
        contest = SimpleNamespace(model="135M", threads=2, compile="aot", chosen=[], instruction_sets={})
        results.merge(tmp_path / "results.json", "decode", contest, [])

    merge_on("25")
    with pytest.raises(ValueError, match=r"from AMD EPYC \(family 25, model 1\), and this is AMD EPYC \(family 26"):
        merge_on("26")


def test_both_sides_decode_the_same_tokens_and_a_shared_engine_outlives_its_contest(tiny):
    require_transformers_5("is not the peer that the benchmarks load")
    prompts, kept = [list(range(5, 25))], {}
    with Contest(str(tiny().folder), 1, 1, "eager", kept) as contest:
        ours = contest.shared()
        expected = contest.transformers().call("generate", prompts, 4)["tokens"]
    assert contest.instruction_sets.keys() == {"Lockstep", "Transformers"}
    with closing(ours), Contest(str(tiny().folder), 1, 1, "eager", kept) as contest:
        assert contest.shared() is ours and ours.call("generate", prompts, 4)["tokens"] == expected


def test_a_trial_keeps_the_changes_that_win_and_is_run_once(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "PAUSE", 0)
    started = []

    def start(a, b):
        started.append(Mock(speed=10 + 3 * a - b))
        return started[-1]

    def find():
        changes = [{"a": 1}, {"b": 1}, {"a": 0}, {"b": -1}]
        return trials.best_settings(start, lambda side, turn: side.speed, {"a": 0, "b": 0}, changes)

    assert [trials.remembered(tmp_path / "trials.json", "key", find) for _ in range(2)] == [{"a": 1, "b": -1}] * 2
    assert [(side.speed, side.close.call_count) for side in started] == [(10, 1), (13, 1), (12, 1), (14, 1)]


def test_the_peak_loops_take_all_the_products_that_they_count():
    if allowed_isas()[0].name == "generic":
        pytest.skip("the generic kernels have no peak rate")
    assert all(Machine(threads=2).rate(limit, seconds=0) > 0 for limit in ("float32", "int8"))  # A wrong sum raises.


def test_a_share_is_of_the_limit_in_the_same_round():
    figure = share("", "read", [(10, 40e9), (20, 80e9), (10, 80e9)], cost=2e9, target=0.9)
    assert figure.ratios == [0.5, 0.5, 0.25] and figure.verdict == "missed"


def test_prefill_counts_the_products_that_transformers_needs_for_one_token(tiny):
    model, length = tiny().model, 10
    config, products = model.config, []
    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                is_late = name == "lm_head" or f"layers.{config.num_hidden_layers - 1}." in name
                rows = 1 if is_late and not name.endswith(("k_proj", "v_proj")) else length
                hook = lambda module, *_, rows=rows: products.append(rows * module.weight.numel())  # noqa: E731
                hooks.enter_context(module.register_forward_hook(hook))
        model(torch.arange(length)[None])
    seen = (config.num_hidden_layers - 1) * sum(range(1, length + 1)) + length
    attention = 2 * seen * config.num_attention_heads * config.head_dim
    assert costs.prefill_products(str(tiny().folder), length) == pytest.approx(sum(products) + attention)


@pytest.mark.parametrize("weights", ["exact", "int4"])
def test_a_step_reads_all_bytes_but_the_embedding_and_then_the_cache(tmp_path, weights):
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = json.loads(material.RANDOM_MODELS["8B-shape"].read_bytes()) | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    entries = open_model(tmp_path / "config.json", CPU, weights).entries
    size = {name: math.prod(entry.shape) * entry.dtype.itemsize for name, entry in entries.items()}
    stats = {"packed_weight_bytes": sum(size.values()), "weights": weights, "cache_dtype": "fp16"}
    read = sum(value for name, value in size.items() if "embed_tokens" not in name)
    cache = 1000 * 2 * 2 * 8 * 8 * 2  # Tokens, layers, keys and values, heads, their width, and bytes.
    assert costs.step_bytes(str(tmp_path), stats, 1000) == pytest.approx(read + cache, rel=0.005)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_llama_cpp_runs_the_same_model(tiny, tmp_path, monkeypatch, family):
    pytest.importorskip("llama_cpp", reason="needs the bench extra")
    from bench.peers import llamacpp

    monkeypatch.setattr(material, "CACHE", tmp_path)
    checkpoint, ids = tiny(family), list(range(5, 45))
    write_f16(checkpoint.folder, material.converted(str(checkpoint.folder), "F16.gguf"))
    peer = llamacpp.LlamaCpp(str(checkpoint.folder), 1, "F16", capacity=128, reuse=True)
    with torch.no_grad():
        expected = checkpoint.model(torch.tensor([ids])).logits[0]
    assert (torch.from_numpy(peer.logits(ids)) - expected).norm() < 0.01 * expected.norm()
    assert peer.generate([ids[:20]], 1)["tokens"] == [[expected[19].argmax()]]


def test_autocomplete_shows_only_the_latest_suggestion(tiny):
    shown = []

    async def type_quickly(editor):
        for text in ("The", "The s", "The sea"):
            editor.on_key(text)
            await asyncio.sleep(0)  # Its request starts.
        shown.clear()
        await editor.task

    with Engine.load(tiny().folder, **QUICK) as engine:
        asyncio.run(type_quickly(Autocomplete(engine, lambda *pair: shown.append(pair), budget=60)))
        expected = engine.generate("The sea", SamplingParams(max_tokens=16, temperature=0, stop="\n")).text
    assert {text for text, _ in shown} == {"The sea"} and shown[-1][1] == expected
