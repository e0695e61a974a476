"""The whole step on the device: its values beside float32 on the CPU, and CUDA graphs beside plain launches."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from bench.gpu_check.records import Row
from bench.gpu_check.setting import Setting, judge
from lockstep import Completion, SamplingParams, TransformerDecoder, load_model
from lockstep.engine.runner.cuda_graphs import CudaRecorder, GraphRunner, Replay
from lockstep.engine.runner.passes import Carried, Pass, Runner
from lockstep.engine.runner.rows import QueuedRows
from lockstep.engine.runner.step import Step
from lockstep.kernels.backends import resolve_backend
from lockstep.kernels.ops.convolution import NONE
from lockstep.kernels.ops.sample import Sampling
from lockstep.models.decoder import Decoder
from lockstep.models.inventory import architecture_of
from lockstep.models.loading import load_decoder
from lockstep.models.state import CacheSize, CacheTensors
from lockstep.models.storage import choose_storage
from lockstep.support.memory import allocate_cache

# How far the logits may be from float32's, as a share of their norm. These are about twice what the format itself
# costs on the judged shape, and unrelated logits are off by 1.4.
_TOLERANCES = {"bf16": 0.025, "int8": 0.07, "int4": 0.6}
# That of int4 could hide a fault, so each format is held to the reference in the same format too. The two
# differ by about 0.02, since a last bit can round an activation to the next int8 level.
_SAME_FORMAT_TOLERANCE = 0.045


def check_values(setting: Setting) -> Iterator[Row]:
    """A batch of three leaves filler in its bucket, and the longest prompt takes two chunks."""
    checkpoint = setting.checkpoint("judged")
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

    for mode in "eager", "auto":
        for weights, tolerance in _TOLERANCES.items():
            yield judge(f"{weights}, {mode}, beside float32", partial(error, weights, mode, "fp32"), tolerance)
            if weights != "bf16":
                measure = partial(error, weights, mode, weights)
                yield judge(f"{weights}, {mode}, beside the reference in {weights}", measure, _SAME_FORMAT_TOLERANCE)


def _relative_error(out: Completion, reference: TransformerDecoder) -> float:
    """At the worst position. The reference makes one pass over the whole text, with no cache."""
    if out.error:
        raise out.error
    expected = reference(torch.tensor([out.prompt_token_ids + out.token_ids[:-1]]))[0, -len(out.token_ids) :]
    return ((out.logits.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


class _Rerunner:
    """Stands in for CUDA graphs in a rehearsal."""

    def capture(self, run: Replay) -> Replay:
        return run

    def fetch(self, tensors: Sequence[Tensor]) -> Replay:
        return lambda: tensors


def check_replay(setting: Setting) -> Iterator[Row]:
    for weights in "bf16", "int4":
        yield judge(f"{weights}, replayed beside launched", partial(_replay_error, setting, weights), 0.0)


def _replay_error(setting: Setting, weights: str) -> float:
    """The largest difference in a logit, over steps in which rows leave. A replay takes its ids from the device."""
    device = setting.device
    checkpoint = setting.checkpoint("judged", weights)
    architecture = architecture_of(checkpoint)
    storage = choose_storage(checkpoint, architecture, weights, resolve_backend("triton", device, None), device)
    model = load_decoder(checkpoint, architecture, storage, device, threads=1)
    plain, recorded = (Step(model, _cache_for(model)) for _ in range(2))
    launch = Runner(plain, device)
    recorder = _Rerunner() if setting.rehearsal else CudaRecorder()
    replay = GraphRunner(recorded, Runner(recorded, device), recorder, 4, 0, device)
    ids, differences, actual = setting.prompt(4), [], None
    for index, rows in enumerate(setting.size([4] * 20 + [2] * 5 + [1] * 5, [2, 2, 1])):
        work = _decoding_pass(ids[:rows], index)
        expected = launch(work)
        if isinstance(actual, QueuedRows):
            tokens, work.inputs.ids[:] = actual.on_device(list(range(rows)))
            work.carried = Carried(tokens, rows)
        actual = replay(work)
        if actual.tokens != expected.tokens:
            raise ValueError(f"step {index} gave the tokens {actual.tokens}, not {expected.tokens}")
        ids = expected.tokens
        differences.append((actual.logits - expected.logits).abs().max())
    return torch.stack(differences).max().item()


def _cache_for(model: Decoder) -> CacheTensors:
    """Room for four sequences of 256 tokens, whose pages alternate."""
    cache = CacheTensors(model.states, CacheSize(dict.fromkeys(model.states, 64), 0, 4, 16), torch.float16)
    allocate_cache(cache, model.device)
    for _, _, tables in cache.groups():
        tables.copy_(torch.arange(64).view(16, 4).T)
    return cache


def _decoding_pass(ids: list[int], index: int) -> Pass:
    work = Pass()
    for table, token in enumerate(ids):
        work.add_tokens([token], table, index, [NONE, NONE])
        work.add_rows(1, 0, Sampling(0.8, 0.9, top_k=50, seed=table), index + 1)
    return work
