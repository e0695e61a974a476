"""What the ranks run in test_parallel.py: `python -m tests.engine.parallel_programs PROGRAM OUTPUT ARGUMENT...`.

The functions that take an engine are run on an unsplit one too, for comparison.
"""

import dataclasses
import os
import signal
import sys
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import torch
from torch import distributed

from bench.gpu_check.drafts import cheap_drafts
from lockstep import Engine, SamplingParams, vocab_parallel_cross_entropy
from lockstep.engine import startup
from lockstep.engine.runner import modes
from lockstep.engine.runner.cuda_graphs import GraphRunner
from lockstep.models.sharding.ranks import Ranks
from tests.engine import support
from tests.extras import installed

PROMPT = "The sea is cold and the tea is green and the sea is"
SPLIT_FAMILIES = "qwen3_5_moe", "gemma4", "gpt_oss", "granitemoe", "olmo3"
RANK = int(os.environ.get("RANK", 0))
seeded = partial(SamplingParams, max_tokens=12, seed=5, ignore_eos=True)
load = partial(Engine.load, threads=1, device="cpu")
load_split = partial(load, tensor_parallel=True)


def plain(result):
    if isinstance(result, list):
        return [plain(item) for item in result]
    fields = dataclasses.asdict(result).items()
    return {name: value for name, value in fields if name not in ("timings", "num_cached_tokens") and value is not None}


def basics(engine):
    batch = [seeded(temperature=0), seeded(), seeded(temperature=0.7, seed=-3), seeded(top_k=5), seeded(top_p=0.8)]
    completions = engine.generate_batch([PROMPT] * len(batch), batch)
    return {
        "batch": plain(completions),
        "scores": plain(engine.choose(PROMPT, [completions[0].token_ids, completions[1].token_ids], 0.7)),
        "perplexity": plain(engine.perplexity(PROMPT * 2, window=16)),
    }


def adapted(models, load=load_split):
    """`models` are pairs of a base and an adapter, all joined by commas."""
    results, folders = [], models.split(",")
    for base, adapter in zip(folders[::2], folders[1::2], strict=True):
        with load(base) as engine:
            engine.load_adapter("a", adapter)
            batch = [seeded(adapter="a"), seeded(), seeded(adapter="a", dola_layers=[0, 1], repetition_penalty=1.2)]
            results.append(plain(engine.generate_batch([PROMPT] * 3, batch)))
    return results


def features(engine):
    tensors = {f"return_{name}": True for name in ("logits", "scores", "hidden_states", "attentions")}
    requests = {
        "tempered": seeded(temperature=0.5, logprobs_mode="tempered", top_logprobs=3),
        "processed": seeded(min_p=0.1, logprobs_mode="processed"),
        "penalties": seeded(repetition_penalty=1.3, logit_bias={3: 4, 310: 4}, no_repeat_ngram_size=2),
        "processor": seeded(logits_processors=[lambda _, scores: scores.flip(1)]),
        "tensors": seeded(top_k=20, **tensors),
        "no tensors": seeded(max_tokens=0, **tensors),
        "dola": seeded(dola_layers=[0, 1], repetition_penalty=1.2),
    }
    results = {name: plain(engine.generate(PROMPT, params)) for name, params in requests.items()}
    results["beams"] = plain(engine.beam_search(PROMPT, seeded(), beams=3, max_tokens=6))
    results["top scores"] = plain(engine.score(PROMPT, " the water", top_logprobs=2))
    results["dola scores"] = plain(engine.score(PROMPT, " the water", dola_layers=[0, 1]))
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = {"embed_tokens": (321, 64), "layers.0.mlp.down_proj": (64, 97), "layers.1.self_attn.k_proj": (32, 64)}
    engine.update_weights({f"model.{name}.weight": draw(shape) / 8 for name, shape in shapes.items()})
    return results | {"updated": basics(engine)}


def constrained(engine):
    """Both ranks run every case before any test can skip, so this one does nothing without the extra."""
    return plain(engine.generate(PROMPT, seeded(regex="[a-z]{4} [0-9]{3}"))) if installed("constrained") else None


def updated_experts(engine):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = {"0.mlp.experts.gate_up_proj": (6, 128, 64), "1.mlp.experts.2.down_proj.weight": (64, 64)}
    engine.update_weights({f"model.layers.{name}": draw(shape) / 8 for name, shape in shapes.items()})
    return basics(engine)


def short_scores(engine):
    return [score.logprobs[-1] for score in engine.score_batch([([token], [5, 6]) for token in range(40)])]


def cases(folders):
    """For each name: the model, the options of `Engine.load`, and what to run."""
    llama, gemma, quantised, hybrid, *recent = folders
    return {
        "llama": (llama, {}, features),
        "regex": (llama, {}, constrained),
        "gemma": (gemma, {"prefill_chunk": 5, "max_batch": 2}, basics),
        "reference": (gemma, {"backend": "reference"}, basics),
        "hybrid": (hybrid, {"draft": "ngram", "prefill_chunk": 5}, basics),
        "small pool": (llama, {"kv_cache_memory_bytes": 40_000}, basics),
        "int8": (Path(quantised, "wide"), {"weights": "int8"}, basics),
        "ngram": (llama, {"draft": "ngram"}, basics),
        "draft": (llama, {"draft": llama, "draft_weights": "int4"}, basics),
        **{
            family: (folder, {"prefill_chunk": 9}, basics)
            for family, folder in zip(SPLIT_FAMILIES, recent, strict=False)
        },
        **({"updated experts": (recent[0], {}, updated_experts)} if recent else {}),
    }


def saved_models(folders):
    return {"dense": Path(folders[2], "saved"), "mixture": folders[-1]}


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def sharded_trainer(folder, adapted):
    """A split engine follows a PEFT model whose weights FSDP has sharded over the same ranks."""
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo")
    model, mesh = torch.load(adapted, weights_only=False), distributed.init_device_mesh("cpu", (2,))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    base = [pair for pair in model.named_parameters() if "lora_" not in pair[0]]
    with load_split(folder) as engine:

        def sample():
            engine.reset_prefix_cache()
            return plain(engine.generate(support.PROMPT, seeded()))

        # The first fault is one rank's alone, and comes before the tensors that both must gather.
        faulty = [("model.norm.weight", torch.ones(64) / RANK), *base[:5]]
        updates = faulty, {f"model.layers.{RANK}.input_layernorm.weight": torch.ones(64)}
        results = {"before": sample(), "refusals": [error_of(engine.update_weights, each) for each in updates]}
        results["refused"] = sample()
        engine.update_weights(dict(reversed(base) if RANK else base))
        results["base"] = sample()
        engine.update_weights(model)
        results["adapted"] = sample()
    distributed.destroy_process_group()
    return results


def out_of_step(engine):
    """Calls that reach the ranks at different moments."""
    slow = seeded(max_tokens=90, logits_processors=[lambda _, scores: time.sleep(0.01) or scores])
    time.sleep(0.7 * RANK)  # Longer than idle ranks wait between two messages.
    results = {"unseeded": plain(engine.generate(PROMPT, seeded(seed=None)))}

    def cancel_on_one_rank(ids, scores):
        if RANK == 1 and ids.shape[1] == 60:
            started.result().cancel()
        return scores

    started = Future()
    started.set_result(engine.stream(PROMPT, seeded(max_tokens=90, logits_processors=[cancel_on_one_rank])))
    time.sleep(0.02 * RANK)
    results["joined"] = plain(engine.generate("The tea", seeded()))
    results["cancelled"] = plain(list(started.result())[-1].completion)
    results["timeout"] = plain(engine.generate(PROMPT, dataclasses.replace(slow, timeout=0.05 if RANK else None)))

    stream = engine.stream(PROMPT, seeded())
    own = [torch.tensor([RANK + turn]) for turn in range(20)]
    for tensor in own:
        distributed.all_reduce(tensor)
    return results | {"beside": plain(list(stream)[-1].completion), "own sums": torch.cat(own).tolist()}


def widest_exchange(function):
    """The most numbers that a rank put into one gather."""
    sizes, stack = [], Ranks.stack
    Ranks.stack = lambda ranks, x, *group: sizes.append(x.numel()) or stack(ranks, x, *group)
    function()
    Ranks.stack = stack
    return max(sizes)


def stepping_ahead(model):
    """A batch from an engine whose passes count as queued, the same from a plain one, and the guessed tokens."""
    recorder, guessed = SimpleNamespace(capture=lambda run: run, fetch=lambda tensors: lambda: tensors), []

    def runner(step, device):
        graphs = GraphRunner(step, None, recorder, step.cache.size.tables, 64, device)
        return lambda work: guessed.append(work.carried.leading if work.carried else 0) or graphs(work)

    def complete(engine):
        batch = [seeded(), seeded(top_p=0.8), seeded(top_k=9, logit_bias={3: 4}), seeded(top_logprobs=2)]
        with engine:
            return plain(engine.generate_batch([PROMPT] * len(batch), batch))

    with mock.patch.object(modes, "Runner", runner):
        ahead = load_split(model, compile="eager", prefill_chunk=64)
    return complete(ahead), complete(load_split(model)), sum(guessed)


def loss_inputs():
    logits = torch.randn(2, 3, 11, generator=torch.Generator().manual_seed(0)) * 30
    logits[0, 0, 4:] = -torch.inf
    return logits, torch.tensor([[0, 3, 4], [10, -100, 7]])


def split_loss():
    logits, target = loss_inputs()
    own = logits.tensor_split([4], dim=2)[RANK].clone().requires_grad_()
    loss = vocab_parallel_cross_entropy(own, target)
    loss.sum().backward()
    return loss.detach(), own.grad, error_of(vocab_parallel_cross_entropy, own, target + 1 + 99 * (target < 0))


def tiny_models(*folders):
    distributed.init_process_group("gloo")
    results, llama = {}, folders[0]
    for name, (model, options, run) in cases(folders).items():
        with load_split(model, **options) as engine:
            results[name] = run(engine)
    for kind, folder in saved_models(folders).items():
        with load_split(folder) as engine:
            results[f"saved {kind}"] = short_scores(engine)
    with load_split(llama, weights="int8") as fresh, load_split(Path(folders[2], "narrow")) as saved:
        results["cut groups"] = [short_scores(fresh), short_scores(saved)]
    with load_split(llama) as engine:
        results["out of step"] = out_of_step(engine)
        results["exchanged"] = {
            "sampling": widest_exchange(lambda: engine.generate(PROMPT, seeded())),
            "scoring": widest_exchange(lambda: engine.score(PROMPT, [1, 2, 300])),
            "top_k": widest_exchange(lambda: engine.generate(PROMPT, seeded(top_k=2))),
        }
        results["other prompts"] = error_of(engine.generate, [1, 2, RANK])
    with load_split(llama) as engine:
        if RANK == 0:
            results["closed early"] = error_of(engine.generate_batch, [PROMPT])
    results["ahead"] = stepping_ahead(llama)
    results["failed to load"] = error_of(load_split, llama, max_seq_len=10**6 if RANK else None)
    results["loss"] = split_loss()  # On the default group, which the engines have left alone.
    distributed.destroy_process_group()
    return results


def compiled(model, mode):
    with load_split(model, compile=mode) as engine:
        results = {"compiled": basics(engine), "mode": engine.stats()["compile"]}
    with load_split(model, compile="eager") as engine:
        return results | {"eager": basics(engine), "default group": distributed.is_initialized()}


def real_model(model):
    before = psutil.Process().memory_info().rss
    with load_split(model, threads=None) as engine:
        return {"resident": psutil.Process().memory_info().rss - before, "stats": engine.stats(), **basics(engine)}


def killed(model):
    """Prints the tokens of one request. In the next, the last rank dies."""

    def die(ids, scores):
        if RANK == 2 and ids.shape[1] > 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return scores

    engine = load_split(model)
    print(engine.generate(PROMPT, seeded()).token_ids, flush=True)
    engine.generate_batch([[1, 2]], seeded(logits_processors=[die]))


if __name__ == "__main__":
    startup.Policy = cheap_drafts
    program, output, *arguments = sys.argv[1:]
    torch.save(globals()[program](*arguments), Path(output, f"{RANK}.pt"))
