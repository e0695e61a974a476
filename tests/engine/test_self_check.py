"""What an engine checks at load on a GPU. Here the interpreter passes for one, with a stand-in for CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import distributed

from lockstep import BuildError
from lockstep.engine import startup
from lockstep.engine.checking import kernels, twins
from lockstep.engine.checking.verdict import trusted
from lockstep.engine.runner import modes
from lockstep.kernels import backends
from lockstep.models.checkpoint.folder import open_checkpoint
from lockstep.models.inventory import architecture_of
from lockstep.models.layers import attention, basic, feed_forwards, recurrent
from lockstep.models.layers.builder import Storage
from lockstep.models.loading import load_decoder
from lockstep.models.sharding.ranks import Ranks
from lockstep.models.sharding.shard import Shard
from tests.engine.support import PROMPT, seeded

pytest.importorskip("triton", reason="Triton is not installed")
from lockstep.kernels.triton import INTERPRETED

pytestmark = [
    pytest.mark.skipif(not INTERPRETED, reason="this process runs its kernels on the GPU"),
    pytest.mark.filterwarnings("error::UserWarning"),
]
SMALL = {"max_batch": 1, "max_seq_len": 20, "prefill_chunk": 1}


class Rerunner:
    def capture(self, run):
        return run

    def fetch(self, tensors):
        return lambda: tensors


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    def resolve(backend, *rest):
        return backends.resolve_backend("triton" if backend == "auto" else backend, *rest)

    monkeypatch.setattr(startup, "resolve_backend", resolve)
    monkeypatch.setattr(backends, "launches_on_gpu", lambda backend, device: backend == "triton")
    monkeypatch.setattr(modes, "CudaRecorder", Rerunner)


@pytest.fixture
def one_block(tiny):
    return tiny(num_hidden_layers=1)


@pytest.fixture
def trusting(monkeypatch):
    monkeypatch.setattr(startup, "trusted", lambda models, *_: models)


def spoil(monkeypatch, module, name, change):
    """Pass the results of an op on the triton back end through `change`."""
    op = getattr(module, name)

    def spoiled(*arguments, **options):
        result = op(*arguments, **options)
        named = [options.get("backend"), *(getattr(each, "backend", each) for each in arguments)]
        return change(result) if any(isinstance(each, str) and each == "triton" for each in named) else result

    monkeypatch.setattr(module, name, spoiled)


def resolved(engine):
    return engine.stats()["backend"], engine.stats()["compile"]


def test_sound_kernels_are_replayed_and_the_checks_leave_no_trace(load, tiny):
    engine = load(tiny("lfm2", num_hidden_layers=2), **SMALL)
    assert resolved(engine) == ("triton", "replay")
    assert not any(buffer.any() for buffer in engine._runtime.cache.tensors.buffers())
    assert not any(engine.stats()[key] for key in ("prefill_tokens", "kv_cache_used_bytes", "compilations"))


@pytest.mark.parametrize(
    ("family", "weights", "changes"),
    [
        ("gemma4", "bf16", {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}),
        ("gpt2", "fp16", {}),
        ("qwen3_5_moe", "int4", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}),
    ],
    ids=["gemma4", "gpt2", "qwen3_5_moe"],
)
def test_rounding_raises_no_alarm(load, tiny, monkeypatch, family, weights, changes):
    monkeypatch.setattr(twins, "_WEIGHTS_AT_ONCE", 3000)
    monkeypatch.setattr(kernels, "_pass_sizes", lambda most: [8])
    monkeypatch.setattr(kernels, "_sampler_fault", lambda *_: None)
    assert resolved(load(tiny(family, **changes), **SMALL, weights=weights, compile="eager")) == ("triton", "eager")


def wrong_in_one_row(y):
    return torch.cat([y[:-1], y[-1:] * 1.5])


@pytest.mark.parametrize(
    ("family", "module", "op", "place"),
    [
        ("llama", basic, "embed", "output of embedding"),
        ("llama", basic, "rotation", "output of rotaries.0"),
        ("llama", basic, "linear", "output of blocks.0.mixer.qkv"),
        ("llama", attention, "attention", "input of blocks.0.mixer.output"),
        ("gemma2", basic, "normalize", "output of blocks.0.mixer_post_norm"),
        ("lfm2", recurrent, "convolution", "input of blocks.0.mixer.output"),
        ("qwen3_5", recurrent, "delta_rule", "input of blocks.0.mixer.output"),
        ("qwen3_moe", feed_forwards, "experts", "output of blocks.0.feed_forward"),
    ],
)
def test_a_wrong_op_is_named_and_the_reference_takes_over(load, tiny, monkeypatch, family, module, op, place):
    spoil(monkeypatch, module, op, wrong_in_one_row)
    with pytest.warns(UserWarning, match=f"reference back end, because the Triton kernels get the {place} wrong"):
        engine = load(tiny(family), **SMALL)
    assert resolved(engine) == ("reference", "eager")
    expected = load(tiny(family), **SMALL, backend="reference").generate(PROMPT, seeded(2))
    assert engine.generate(PROMPT, seeded(2)) == expected


@pytest.mark.parametrize(
    ("module", "op", "change", "cause"),
    [
        (basic, "linear", mock.Mock(side_effect=KeyError("no such tile")), "failed with KeyError: 'no such tile'"),
        (basic, "linear", lambda y: y * torch.nan, "distance from the reference is inf"),
        (kernels, "sample", lambda draw: draw._replace(tokens=draw.tokens + 1), "draws other tokens"),
        (kernels, "resample", lambda draw: (draw[0], draw[1] + 0.1), "other log-probabilities"),
    ],
    ids=["crash", "NaN", "sampler", "edited sampler"],
)
def test_other_faults_are_named_too(load, one_block, monkeypatch, module, op, change, cause):
    monkeypatch.setattr(kernels, "_pass_sizes", lambda most: [8])
    spoil(monkeypatch, module, op, change)
    with pytest.warns(UserWarning, match=cause):
        assert resolved(load(one_block, **SMALL, draft=one_block.folder if module is basic else None)) == (
            "reference",
            "eager",
        )


def test_a_named_back_end_raises_and_naming_the_mode_too_skips_the_check(load, one_block, monkeypatch):
    spoil(monkeypatch, basic, "embed", wrong_in_one_row)
    with pytest.raises(BuildError, match="output of embedding wrong"):
        load(one_block, **SMALL, backend="triton")
    assert resolved(load(one_block, **SMALL, backend="triton", compile="eager")) == ("triton", "eager")


@pytest.mark.parametrize(
    ("factor", "warning", "backend"),
    [(1 + 2**-20, "depend on the batch.*qkv has other bits in a pass of", "triton"), (2, "qkv wrong", "reference")],
)
def test_a_product_that_differs_only_in_a_large_pass(load, one_block, monkeypatch, factor, warning, backend):
    monkeypatch.setattr(kernels, "_pass_sizes", lambda most: [1, 17])
    spoil(monkeypatch, basic, "linear", lambda y: y * factor if len(y) > 16 else y)
    with pytest.warns(UserWarning, match=warning):
        assert load(one_block, **SMALL, compile="eager").stats()["backend"] == backend


def test_passes_reach_every_band_of_tiles_that_the_engine_can(monkeypatch):
    monkeypatch.setattr("lockstep.kernels.triton.tiles.TILES", {"a": {16: {}, 128: {}}, "b": {4: {}, 64: {}}})
    assert kernels._pass_sizes(100) == [1, 8, 17, 65, 100]


def test_one_block_of_each_kind_is_run(load, tiny, trusting):
    model = load(tiny("lfm2"), **SMALL, compile="eager")._runtime.model
    short = twins.abridged(model, "reference")
    assert [hasattr(block, "mixer") for block in short.blocks] == [True, True, False]
    assert short.head.matrix.data is model.head.matrix.data


def frozen(self, run):
    outputs = run()
    return lambda: outputs


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        (mock.Mock(side_effect=RuntimeError("not permitted\nwhen capturing")), "RuntimeError: not permitted$"),
        (frozen, "gives other results than the launches"),
    ],
    ids=["capture", "replay"],
)
def test_bad_graphs_leave_auto_eager_and_make_replay_raise(load, one_block, monkeypatch, trusting, capture, cause):
    monkeypatch.setattr(Rerunner, "capture", capture)
    with pytest.warns(UserWarning, match=f"eager mode, because .*{cause}"):
        assert resolved(load(one_block, **SMALL)) == ("triton", "eager")
    with pytest.raises(BuildError, match=cause):
        load(one_block, **SMALL, backend="triton", compile="replay")


def test_replay_stays_on_the_cpu_unless_a_gpu_is_named(load, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert resolved(load(device="auto", compile="replay")) == ("cpu", "replay")
    assert startup._backend_to_replay(startup.LoadOptions("any", device="cuda:1")) == "triton"


def test_the_prefill_chunk_follows_the_device():
    cases = [("cpu", "cpu"), ("triton", "cpu"), ("reference", "cuda"), ("triton", "cuda")]
    chunks = [backends.default_prefill_chunk(backend, torch.device(device)) for backend, device in cases]
    assert chunks == [256, 256, 256, 2048]


def test_two_ranks_fall_back_together_if_the_kernels_fail_on_one(one_block, monkeypatch):
    store, checkpoint = distributed.HashStore(), open_checkpoint(one_block.folder)
    models = [
        load_decoder(checkpoint, architecture_of(checkpoint), Storage("triton"), torch.device("cpu"), 1, Shard(rank, 2))
        for rank in range(2)
    ]
    broken, linear = models[1].blocks[0].feed_forward.up.matrix.data, basic.linear

    def fail_on_the_second(x, matrix, **options):
        if matrix.backend == "triton" and matrix.data is broken:
            raise RuntimeError("out of resources")
        return linear(x, matrix, **options)

    def settle(rank):
        ranks = Ranks(distributed.ProcessGroupGloo(store, rank, 2))
        return trusted([models[rank]], [torch.float32], 20, 2, True, ranks)[0].storage.backend

    monkeypatch.setattr(basic, "linear", fail_on_the_second)
    with pytest.warns(UserWarning) as caught, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(settle, range(2))) == ["reference"] * 2
    causes = sorted(str(warning.message).partition("because ")[2] for warning in caught)
    assert causes == [
        "a Triton kernel failed with RuntimeError: out of resources",
        "the check of the kernels failed on rank 1",
    ]
