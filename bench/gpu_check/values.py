"""The whole step on the device, beside float32 on the CPU, and the check that an engine makes at load."""

import warnings
from collections.abc import Iterator
from functools import cache, partial

import torch

from bench.gpu_check.records import Row
from bench.gpu_check.setting import Setting, judge
from lockstep import Completion, SamplingParams, TransformerDecoder, load_model
from lockstep.engine.checking.kernels import check_kernels

# How far the logits may be from float32's, as a share of their norm. These are about twice what the format itself
# costs on the judged shape, and unrelated logits are off by 1.4.
_TOLERANCES = {"bf16": 0.025, "int8": 0.07, "int4": 0.6}
# That of int4 could hide a fault, so each format is held to the reference in the same format too. The two
# differ by about 0.02, since a last bit can round an activation to the next int8 level.
_SAME_FORMAT_TOLERANCE = 0.045


def check(setting: Setting) -> Iterator[Row]:
    """A batch of three leaves filler in its bucket, and the longest prompt takes two chunks."""
    checkpoint = setting.checkpoint("dense")
    prompts = [setting.prompt(length, length) for length in setting.size((5, 40, 300), (2, 3, 20))]
    params = SamplingParams(max_tokens=setting.size(12, 2), seed=1, ignore_eos=True, return_logits=True)

    @cache
    def generate(weights: str, mode: str) -> list[Completion]:
        with setting.engine(checkpoint, mode, weights=weights, max_batch=4, max_seq_len=512) as engine:
            return engine.generate_batch(prompts, params)

    @cache
    def reference(weights: str) -> TransformerDecoder:
        return load_model(checkpoint, weights=weights, backend="reference", device="cpu")

    def error(weights: str, mode: str, judged_by: str) -> float:
        return max(_relative_error(out, reference(judged_by)) for out in generate(weights, mode))

    for mode in setting.size(("eager", "replay"), ("eager",)):
        for weights, tolerance in _TOLERANCES.items():
            yield judge(f"{weights}, {mode}, beside float32", partial(error, weights, mode, "fp32"), tolerance)
            if weights != "bf16":
                measure = partial(error, weights, mode, weights)
                yield judge(f"{weights}, {mode}, beside the reference in {weights}", measure, _SAME_FORMAT_TOLERANCE)


def check_loading(setting: Setting) -> Iterator[Row]:
    """A plain load must find nothing to warn of. The other stages name their mode, so a false alarm spares them."""

    def alarms(shape: str, weights: str) -> int:
        load = partial(setting.engine, setting.checkpoint(shape, weights), "auto", max_batch=2, max_seq_len=600)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", category=UserWarning, module="lockstep")
            engine = load()
        with engine:
            if setting.rehearsal:  # A load checks nothing under the interpreter.
                return sum(map(bool, check_kernels(engine._runtime.model, torch.bfloat16, 20, 2)))
            return int(engine.stats()["compile"] != "replay")

    cases = [("0.6B", "bf16"), ("dense", "int4"), ("mixture", "bf16"), ("hybrid", "int8")]
    for shape, weights in setting.size(cases, cases[:1]):
        yield judge(f"{shape}, {weights}, alarms at load", partial(alarms, shape, weights), 0)


def _relative_error(out: Completion, reference: TransformerDecoder) -> float:
    """At the worst position. The reference makes one pass over the whole text, with no cache."""
    if out.error:
        raise out.error
    expected = reference(torch.tensor([out.prompt_token_ids + out.token_ids[:-1]]))[0, -len(out.token_ids) :]
    return ((out.logits.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
