"""An engine that replays CUDA graphs must give the bits of one that launches each kernel."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch

from bench.gpu_check.drafts import drafting_freely
from bench.gpu_check.records import Row
from bench.gpu_check.setting import Setting, judge
from lockstep import Completion, SamplingParams
from lockstep.engine.runner.passes import Runner


def check(setting: Setting) -> Iterator[Row]:
    for shape, weights in setting.size(
        [("dense", "bf16"), ("mixture", "int4"), ("hybrid", "bf16")], [("dense", "bf16")]
    ):
        for work in "decoding", "prefill", "drafts":
            measure = partial(_error, setting, shape, weights, work)
            yield judge(f"{shape}, {weights}, {work}, replayed beside launched", measure, 0.0)


def _error(setting: Setting, shape: str, weights: str, work: str) -> float:
    """The largest difference in a logit or a log-probability."""
    differences = []
    replayed, launched = (_generate(setting, shape, weights, work, mode) for mode in ("replay", "eager"))
    for actual, expected in zip(replayed, launched, strict=True):
        if actual.token_ids != expected.token_ids:
            raise ValueError(f"the tokens are {actual.token_ids}, not {expected.token_ids}")
        differences.append((torch.tensor(actual.logprobs) - torch.tensor(expected.logprobs)).abs().max())
        if expected.logits is not None:
            differences.append((actual.logits - expected.logits).abs().max().cpu())
    return torch.stack(differences).max().item()


def _generate(setting: Setting, shape: str, weights: str, work: str, mode: str) -> list[Completion]:
    options = {
        "max_batch": setting.size(4, 2),
        "max_seq_len": setting.size(1024, 32),
        "prefill_chunk": setting.size(256, 2),
    }
    with setting.pretending() as stack, drafting_freely():
        draft = "ngram" if work == "drafts" else None
        engine = stack.enter_context(setting.engine(setting.checkpoint(shape, weights), mode, draft=draft, **options))
        if mode == "replay":
            stack.enter_context(patch.object(Runner, "__call__", side_effect=RuntimeError("a pass had no graph")))
        outs = engine.generate_batch(*zip(*_requests(setting, work), strict=True))
        if error := next((out.error for out in outs if out.error), None):
            raise error
        if draft and not engine.stats()["accepted"]:
            raise RuntimeError("no draft was accepted")
        return outs


def _requests(setting: Setting, work: str) -> list[tuple[list[int], SamplingParams]]:
    params = partial(SamplingParams, top_p=setting.size(0.9, 1.0), ignore_eos=True)
    if work == "drafts":  # The request repeats itself.
        return [([5] * 4, params(max_tokens=setting.size(24, 3), seed=0, logit_bias={5: 30}))]
    if work == "prefill":
        lengths = setting.size((1, 70, 700), (3,))
        return [(setting.prompt(n, n), params(max_tokens=1, seed=n, return_logits=True)) for n in lengths]
    # Requests end and join while a step is queued ahead, and every other one has penalties.
    return [
        (setting.prompt(1, n), params(max_tokens=new, seed=n, repetition_penalty=1 + n % 2 / 4))
        for n, new in enumerate(setting.size((30, 5, 12, 21, 9, 17), (2, 3)))
    ]
