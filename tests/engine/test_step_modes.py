"""The compile modes. Compiling is slow, so the tests share one package, which the first of them builds."""

import gc
import shutil
import subprocess
import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from lockstep import BuildError, Engine, SamplingParams
from lockstep.engine.runner.package import Recipe, load_package_runner
from lockstep.engine.runner.step import Step
from lockstep.engine.runner.traced import with_own_code
from lockstep.kernels.cpu import loading
from lockstep.kernels.library import call
from lockstep.support.store import cache_folder
from tests.engine.support import cache_state

TRACED_MODES = ["default", "reduce-overhead", "max-autotune"]
SEEDED = SamplingParams(max_tokens=6, seed=1, ignore_eos=True)


def open_engine(checkpoint, mode, **options):
    return Engine.load(checkpoint.folder, **{"compile": mode, "device": "cpu", "threads": 1} | options)


def varied_calls(engine):
    """Twelve calls, whose passes have 1 to 70 tokens, of which none, one or many are wanted or inspected."""
    long = list(range(3, 73))

    def params(**settings):
        return SamplingParams(**{"max_tokens": 4, "seed": 5} | settings)

    states = engine.generate([9, 8], params(return_hidden_states=True, return_logits=True))
    return [
        engine.generate([7], params(temperature=0)),
        engine.generate([7, 8], params(top_k=5)),
        engine.generate(long, params(temperature=0.5, top_p=0.7)),
        engine.generate(long[:33], params(min_p=0.2, top_logprobs=3)),
        engine.generate_batch([[1], [2, 3, 4]], params(repetition_penalty=1.3)),
        engine.generate_batch([long[n:] for n in range(60, 69)], [params(max_tokens=n + 1) for n in range(9)]),
        engine.generate_batch([[5, 6]], params(), n=3),
        engine.beam_search([4, 4], params(), beams=2),
        engine.score([1], long[:20], temperature=0.7),
        engine.score([1], long[:5], dola_layers=[0, 1]),
        engine.choose([3, 1], [[2], [5, 6, 7]]),
        (states, states.hidden_states.tolist(), states.logits.tolist()),
    ]


@pytest.fixture(scope="module")
def eager_results(tiny):
    with open_engine(tiny(), "eager", prefill_chunk=32) as engine:
        return varied_calls(engine)


@contextmanager
def without_packages(folder):
    """An empty cache. What is built there is copied to the user's, where the tests of other files will find it."""
    loading.load_kernels()  # These two come from the user's cache, which saves building them again.
    load_package_runner(cache_folder())
    yield
    for package in cache_folder(folder).glob("*.pt2"):
        if not any(cache_folder().glob(f"{package.name.partition('.')[0]}.*.pt2")):
            shutil.copy(package, cache_folder())


@pytest.fixture(scope="module")
def first_start(tiny, tmp_path_factory):
    """What an "aot" engine did on an empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    with without_packages(folder), open_engine(tiny(), "aot", cache_dir=folder) as engine:
        return SimpleNamespace(folder=folder, stats=engine.stats())


def test_a_kept_package_gives_the_bits_of_eager_and_nothing_compiles(tiny, first_start, eager_results):
    assert (first_start.stats["compile"], first_start.stats["compilations"]) == ("aot", 1)
    with open_engine(tiny(), "aot", cache_dir=first_start.folder, prefill_chunk=32, threads=2) as engine:
        assert varied_calls(engine) == eager_results
        assert (engine.stats()["compile"], engine.stats()["compilations"]) == ("aot", 0)


def test_a_package_that_is_not_open(first_start):
    with pytest.raises(ValueError, match="not open"):
        call(torch.ops.lockstep.run_package, -1, [], 1)
    with pytest.raises(ValueError, match="not open"):
        call(torch.ops.lockstep.close_package, -1)


@pytest.mark.parametrize("mode", ["replay", "auto"])
def test_a_replay_gives_the_bits_of_eager_and_starts_no_process(tiny, tmp_path, monkeypatch, eager_results, mode):
    checkpoint = tiny()
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **_: pytest.fail(f"started {arguments}"))
    with open_engine(checkpoint, mode, cache_dir=tmp_path, prefill_chunk=32, threads=2) as engine:
        assert (engine.stats()["compile"], engine.stats()["compilations"]) == ("replay", 0)
        monkeypatch.setattr(Step, "forward", lambda *_: pytest.fail("a pass ran eagerly"))
        assert varied_calls(engine) == eager_results
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"backend": "reference"}, {"backend": "triton"}], ids=str)
def test_replay_is_refused_on_the_reference_and_under_the_interpreter(tiny, options):
    with pytest.raises(ValueError, match=r"the triton back end (on|needs) a GPU"):
        open_engine(tiny(), "replay", **options)


@pytest.mark.parametrize("mode", TRACED_MODES)
def test_one_traced_graph_gives_the_bits_of_eager_at_every_size(tiny, eager_results, mode):
    with open_engine(tiny(), mode, prefill_chunk=32) as engine:
        assert (engine.stats()["compile"], engine.stats()["compilations"]) == (mode, 1)
        assert varied_calls(engine) == eager_results
        assert engine.stats()["compilations"] == 1


@pytest.mark.parametrize(("family", "mode"), [("lfm2", "aot"), ("lfm2", "default"), ("gemma2", "aot")])
def test_a_step_with_several_kinds_of_state_gives_the_bits_of_eager(tiny, tmp_path, family, mode):
    load = partial(open_engine, tiny(family), prefill_chunk=32, cache_dir=tmp_path)
    with without_packages(tmp_path), load(mode) as engine, load("eager") as eager:
        assert varied_calls(engine) == varied_calls(eager)
        assert (engine.stats()["compile"], engine.stats()["compilations"]) == (mode, 1)


def test_copies_of_a_function_do_not_share_dynamos_limit_of_graphs():
    def scale(x, factor=2):
        return x * factor

    for size in range(1, 12):
        compiled = torch.compile(with_own_code(scale), backend="eager", fullgraph=True, dynamic=False)
        assert compiled(torch.ones(size)).sum() == 2 * size


@pytest.mark.parametrize("mode", ["eager", "auto", "aot", *TRACED_MODES])
def test_closing_gives_the_memory_back_at_once(tiny, first_start, mode):
    """Even while a stream, a failure's traceback and the compiler still refer to the model."""

    def fail(ids, scores):
        raise KeyError

    engine = open_engine(tiny(), mode, cache_dir=first_start.folder, max_batch=2048)
    stream = engine.stream([1], SEEDED)
    [failed] = engine.generate_batch([[1]], SamplingParams(logits_processors=[fail]))
    assert list(stream) and failed.error.__traceback__
    cache_bytes = sum(tensor.fill_(1).nbytes for tensor in cache_state(engine))
    weights = [StorageWeakRef(weight.untyped_storage()) for weight in engine._runtime.model.buffers()]
    gc.disable()
    try:
        before = psutil.Process().memory_info().rss
        engine.close()
        assert before - psutil.Process().memory_info().rss > 0.95 * cache_bytes > 100e6
        assert all(weight.expired() for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize(("max_batch", "max_seq_len"), [(1, 9), (2, 48), (5, 128)])
def test_a_fine_tune_reuses_the_package_with_any_cache_size(tiny, first_start, max_batch, max_seq_len):
    tuned, sizes = tiny(seed=1), {"max_batch": max_batch, "max_seq_len": max_seq_len}
    with open_engine(tuned, "aot", cache_dir=first_start.folder, **sizes) as aot, open_engine(tuned, "eager") as eager:
        prompts = [[1, 2, 3], [4], [5, 6]]
        assert aot.generate_batch(prompts, SEEDED) == eager.generate_batch(prompts, SEEDED)
        assert aot.stats()["compilations"] == 0


@pytest.mark.parametrize("mode", ["replay", "aot", "default"])
def test_compiled_steps_see_updated_weights(tiny, first_start, mode):
    with open_engine(tiny(), mode, cache_dir=first_start.folder) as engine, open_engine(tiny(seed=1), "eager") as other:
        expected, compilations = other.generate([1, 2], SEEDED).logprobs, engine.stats()["compilations"]
        assert engine.generate([1, 2], SEEDED).logprobs != expected
        engine.update_weights(load_file(tiny(seed=1).folder / "model.safetensors"))
        assert engine.generate([1, 2], SEEDED).logprobs == expected
        assert engine.stats()["compilations"] == compilations


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"rms_norm_eps": 0.1}, {}),
        ({"hidden_act": "relu"}, {}),
        ({"num_hidden_layers": 1}, {}),
        ({}, {"weights": "bf16"}),
        ({}, {"cache_dtype": "fp16"}),
        ({}, {"backend": "reference"}),
    ],
)
def test_a_package_is_not_reused_for_another_step(tiny, first_start, monkeypatch, config, options):
    def refuse(self):
        raise BuildError("a build was needed")

    monkeypatch.setattr(Recipe, "build", refuse)
    with pytest.raises(BuildError, match="a build was needed"):
        open_engine(tiny(**config), "aot", cache_dir=first_start.folder, **options)


@pytest.fixture(params=["absent", "broken"])
def no_compiler(request, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent") if request.param == "absent" else "false")
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loading, "_loaded", None)


def test_without_a_compiler_auto_warns_once_and_runs_the_reference(tiny, no_compiler):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with open_engine(tiny(), "auto") as engine:
            token = engine.generate([1, 2], SamplingParams(max_tokens=1, temperature=0)).token_ids[0]
            assert (engine.stats()["backend"], engine.stats()["compile"]) == ("reference", "eager")
    assert ["reference back end" in str(warning.message) for warning in caught] == [True]
    assert token == tiny().model(torch.tensor([[1, 2]])).logits[0, -1].argmax()


@pytest.mark.parametrize("no_compiler", ["absent"], indirect=True)
@pytest.mark.parametrize(
    ("mode", "backend"), [("eager", "cpu"), ("replay", "auto"), ("aot", "reference"), ("default", "reference")]
)
def test_without_a_compiler_an_explicit_choice_raises(tiny, no_compiler, mode, backend):
    with pytest.raises(BuildError, match=r"^no C\+\+ compiler was found: .*$"):
        open_engine(tiny(), mode, backend=backend)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_cuda_without_a_gpu_is_a_one_line_error(tiny, device):
    with pytest.raises(ValueError, match=r"\A.*no CUDA GPU\Z"):
        open_engine(tiny(), "auto", device=device)


@pytest.mark.cuda
@pytest.mark.parametrize("weights", ["exact", "int8"])
@pytest.mark.parametrize("mode", ["auto", "replay", "aot", *TRACED_MODES])
def test_on_a_gpu_every_mode_agrees_with_eager_and_nothing_compiles_later(tiny, tmp_path, mode, weights):
    options = {"device": "cuda", "weights": weights, "max_batch": 3, "cache_dir": tmp_path}
    with open_engine(tiny(), mode, **options) as engine, open_engine(tiny(), "eager", **options) as eager:
        compilations = engine.stats()["compilations"]
        assert engine.stats()["compile"] == ("replay" if mode == "auto" else mode)
        varied_calls(engine)
        each = [SamplingParams(max_tokens=3 + 4 * n, seed=n, ignore_eos=True) for n in range(5)]
        for out in engine.generate_batch([[n + 1] * (n + 1) for n in range(5)], each):
            scored = eager.score(out.prompt_token_ids, out.token_ids)
            # Rounding can move an int8 activation by a whole level.
            assert out.logprobs == pytest.approx(scored.logprobs, abs=1e-3 if weights == "exact" else 0.1)
        assert engine.stats()["compilations"] == compilations


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["eager", "replay", "aot", *TRACED_MODES])
def test_on_a_gpu_closing_gives_the_memory_back(tiny, tmp_path, mode):
    with open_engine(tiny(vocab_size=100_000), mode, device="cuda", cache_dir=tmp_path) as engine:
        before, size = torch.cuda.memory_allocated(), engine.stats()["weight_bytes"]
    assert before - torch.cuda.memory_allocated() >= size
