import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import generate, load_model
from tests.checkpoints import FAMILIES
from tests.engine.support import PROMPT, assert_greedy, assert_idle, assert_near, greedy, random_ids, seeded

TRITON = {
    "backend": "triton",
    "device": "cuda" if torch.cuda.is_available() else "cpu",
    "max_seq_len": 16,
    "max_batch": 2,
    "cache_dtype": "fp32",
}


@pytest.mark.parametrize("options", [{"backend": "reference"}, TRITON], ids=lambda options: options["backend"])
def test_back_ends_draw_the_same_seeded_tokens(load, options):
    if options is TRITON:
        pytest.importorskip("triton")
    prompts = [PROMPT, [9]]
    edited = seeded(3, temperature=1.5, repetition_penalty=1.3, no_repeat_ngram_size=1)
    params = [edited, seeded(3, top_k=20, top_p=0.9, logprobs_mode="processed")]
    engine = load(**options)
    assert engine.stats()["backend"] == options["backend"]
    expected = load(backend="cpu").generate_batch(prompts, params)
    for out, on_cpu in zip(engine.generate_batch(prompts, params), expected, strict=True):
        assert out.token_ids == on_cpu.token_ids
        assert_near(out.logprobs, on_cpu.logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_past_its_window_on_triton(load, tiny, family):
    pytest.importorskip("triton")
    assert_greedy(tiny(family).model, load(tiny(family), **TRITON).generate(random_ids(6), greedy(2)))


def test_a_quantised_mixture_with_a_16_bit_router_on_triton(load, tiny):
    pytest.importorskip("triton")
    checkpoint, options = tiny("granitemoe", dtype=torch.bfloat16), TRITON | {"weights": "int8"}
    engines = [load(checkpoint, **options | {"backend": backend}) for backend in ("triton", "reference")]
    assert_near(*(engine.score([1], [2, 3, 4]).logprobs for engine in engines))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_forks_and_preemption_on_the_other_back_ends(load, tiny, backend):
    """The samples share a page that they have to copy, and three pages cannot hold them all."""
    if backend == "triton":
        pytest.importorskip("triton")
    checkpoint, page, snapshot = tiny("lfm2"), 4096, 1024
    options = TRITON | {"backend": backend, "max_seq_len": 32, "max_batch": 3}
    engine = load(checkpoint, **options, kv_cache_memory_bytes=3 * page + 4 * snapshot)
    outs = engine.generate_batch([random_ids(14)], seeded(4), n=3)
    for out, expected in zip(outs, load(checkpoint).generate_batch([random_ids(14)], seeded(4), n=3), strict=True):
        assert out.token_ids == expected.token_ids
        assert_near(out.logprobs, expected.logprobs)
    assert engine.stats()["preempted"] and engine.stats()["reused_tokens"]
    assert_idle(engine)


def rescaled(checkpoint, folder, larger, smaller, factor=30_000):
    """The same function, but with one projection's outputs beyond the range of fp16."""
    weights = load_file(checkpoint.folder / "model.safetensors")
    scales = {f"{larger}.weight": factor, f"{smaller}.weight": 1 / factor}
    shutil.copytree(checkpoint.folder, folder)
    save_file(
        {name: x * scales.get(name.split(".", 4)[-1], 1) for name, x in weights.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize(
    ("family", "larger", "smaller"), [("llama", "v_proj", "o_proj"), ("gemma2", "k_proj", "q_proj")]
)
def test_an_overflow_of_an_fp16_cache_is_an_error_that_names_it(load, tiny, tmp_path, backend, family, larger, smaller):
    if backend == "triton":
        pytest.importorskip("triton")
    options = TRITON | {"backend": backend} | ({} if backend == "triton" else {"device": "cpu"})
    folder = rescaled(tiny(family), tmp_path / "model", larger, smaller)
    assert_greedy(tiny(family).model, load(folder, **options).generate(PROMPT, greedy(1)))
    engine, advice = load(folder, **options | {"cache_dtype": "fp16"}), "too large for the fp16 cache"
    with pytest.raises(FloatingPointError, match=advice):
        engine.generate(PROMPT, greedy(1))
    with pytest.raises(FloatingPointError, match=advice):
        engine.score(PROMPT, [5])
    model = load_model(folder, backend=backend, device=options["device"])
    model.setup_caches(1, torch.float16, decoder_max_seq_len=16)
    with pytest.raises(ValueError, match=advice):
        generate(model, torch.tensor(PROMPT, device=options["device"]), max_generated_tokens=1)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_are_not_rounded_to_the_type_of_the_weights(tiny, backend, dtype):
    if backend == "triton":
        pytest.importorskip("triton")
    checkpoint, device = tiny(dtype=dtype), TRITON["device"]
    model = load_model(checkpoint.folder, backend=backend, device=device)
    logits, states = model(torch.tensor([PROMPT], device=device), output_hidden_states=True)
    last = states[-1].to(dtype) if backend == "triton" else states[-1]  # Tensor cores take both in one type.
    assert_near(logits.cpu(), (last.cpu().double() @ checkpoint.model.lm_head.weight.double().T).float(), 2e-5)
