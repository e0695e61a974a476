"""Runs models, and compares every bit of their results with golden.json.

    python tests/exactness/golden.py            check the installed Lockstep, and print its instruction set
    python tests/exactness/golden.py --real     the same for 200 tokens of SmolLM2-135M, which it downloads
    python tests/exactness/golden.py --renew    after a deliberate change of arithmetic, with and without --real

It needs nothing but Lockstep, so it can check a wheel on any machine. The values only say that nothing has changed;
the other tests say that they are right.
"""

import argparse
import hashlib
import json
import sys
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file

from lockstep import Engine, SamplingParams
from lockstep.models.families import read_architecture
from lockstep.models.random_weights import stored_shapes

GOLDEN = Path(__file__).with_suffix(".json")
# Few of these sizes fill a vector. The prompt spans two of attention's spans, and Llama's vocabulary two segments.
PROMPT = [(7 * index * index + 3) % 500 for index in range(270)]
SIZES = {
    "vocab_size": 541,
    "hidden_size": 88,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 320,
}
STRETCHED = {"factor": 5.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1 + index / 10 for index in range(11)], "long_factor": [4.0] * 11}
EXPERTS = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 21, "linear_value_head_dim": 70}
HYBRID = SIZES | DELTA | {"head_dim": 24, "full_attention_interval": 2}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "head_dim": 20,
    "global_head_dim": 40,
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 541,
    "enable_moe_block": True,
    "top_k_experts": 2,
}
CONFIGS = {
    "llama": SIZES | {"vocab_size": 8237, "rope_theta": 5e5, "rope_scaling": LLAMA3 | STRETCHED},
    "gpt2": {"vocab_size": 541, "n_embd": 60, "n_layer": 3, "n_head": 3, "activation_function": "gelu"},
    "qwen3": SIZES | {"head_dim": 40, "rope_scaling": {"rope_type": "yarn", "truncate": False} | STRETCHED},
    "gemma2": SIZES | {"head_dim": 24, "sliding_window": 37, "attn_logit_softcapping": 4.0},
    "phi3": SIZES | {"rope_scaling": LONGROPE, "max_position_embeddings": 999, "original_max_position_embeddings": 320},
    "lfm2": SIZES | {"full_attn_idxs": [1], "block_ff_dim": 96, "block_multiple_of": 32, "conv_bias": True},
    "lfm2_moe": SIZES | EXPERTS | {"layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 33},
    "qwen3_moe": SIZES | EXPERTS,
    "gemma4_text": SIZES | EXPERTS | GEMMA4 | {"sliding_window": 37},
    "gpt_oss": SIZES | {"num_local_experts": 5, "head_dim": 20, "swiglu_limit": 0.9},
    "smollm3": SIZES | {"no_rope_layer_interval": 2},
    "granite": SIZES | {"attention_multiplier": 0.2, "residual_multiplier": 0.22, "logits_scaling": 1.3},
    "granitemoe": SIZES | {"attention_multiplier": 0.2, "residual_multiplier": 0.22, "embedding_multiplier": 3},
    "mixtral": SIZES,
    "qwen2": SIZES | {"head_dim": 72},  # An int8 cache rotates 64 of these channels.
    "olmo3": SIZES | {"sliding_window": 37},
    "ministral3": SIZES
    | {"head_dim": 20, "rope_parameters": {"llama_4_scaling_beta": 0.1, "type": "yarn"} | STRETCHED},
}
# Each is a family, a weight format and a type of cache, and perhaps the type of an adapter's numbers.
CASES = [f"llama {weights} auto" for weights in ("exact", "fp32", "fp16", "int8", "int6", "int4")]
CASES += [
    "gpt2 exact auto",
    "gpt2 int8 bf16",
    "qwen3 int4 fp32",
    "gemma2 exact fp16",
    "phi3 int8 auto",
    "lfm2 int8 auto",
    "lfm2_moe int4 auto",
    "qwen3_5_text exact auto",
    "qwen3_5_moe_text int8 auto",
    "qwen3_moe int6 auto",
    "gemma4_text int8 auto",
    "gpt_oss exact auto",
    "smollm3 int8 auto",
    "granite int8 auto",
    "granitemoe int4 auto",
    "mixtral int8 auto",
    "olmo3 int8 auto",
    "ministral3 int8 auto",
    "qwen2 exact int8",
    "llama exact auto float32",
    "qwen3 int8 auto float32",
    "phi3 exact auto bfloat16",
]
REAL_CASES = [f"HuggingFaceTB/SmolLM2-135M-Instruct {weights} auto" for weights in ("exact", "int8", "int4")]


def random_values(name, shape):
    """They are made of random integers, since normal numbers would pass through the C library."""
    random = numpy.random.RandomState(zlib.crc32(name.encode()))
    return random.randint(-(2**15), 2**15, (2, *shape)).prod(axis=0) / 2**31


def write_model(family, folder):
    config, tensors = {"model_type": family} | CONFIGS[family], {}
    for stored, shape in stored_shapes(read_architecture(config)).items():
        values = random_values(stored.names[0], shape)
        is_gain = len(shape) == 1 and not stored.names[0].endswith("bias")
        tensors[stored.names[0]] = torch.from_numpy(values + (1 - stored.offset) * is_gain).float().bfloat16()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def write_adapter(family, dtype, folder):
    """It adapts every matrix, and its gates and values differ in rank."""
    tensors, config = {}, {"r": 19, "lora_alpha": 2, "use_rslora": True, "rank_pattern": {"gate_proj": 5}}
    for stored, shape in stored_shapes(read_architecture({"model_type": family} | CONFIGS[family])).items():
        module = stored.names[0].removesuffix(".weight")
        kind, rank = "lora_embedding_{}" if "embed" in module else "lora_{}.weight", 5 if "gate_proj" in module else 19
        if len(shape) == 2:
            outputs, inputs = shape[::-1] if "embed" in module else shape
            for factor, own in ("A", (rank, inputs)), ("B", (outputs, rank)):
                name = f"base_model.model.{module}.{kind.format(factor)}"
                tensors[name] = torch.from_numpy(random_values(name, own)).float().to(getattr(torch, dtype))
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "LORA"}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def summarise_real(engine):
    sample = engine.generate("The sea is", SamplingParams(max_tokens=200, seed=1, temperature=0.8, ignore_eos=True))
    return {"text": sample.text[:60], "ids": digest(sample.token_ids), "logprobs": digest(sample.logprobs)}


def summarise(engine):
    """The ids of one sample, its first log-probabilities, and a digest of each other call's results."""
    params = SamplingParams(max_tokens=6, seed=1, temperature=1.3, ignore_eos=True, top_logprobs=3)
    filtered = replace(params, logprobs_mode="processed")
    sample, short = engine.generate(PROMPT, replace(params, max_tokens=12, return_logits=True)), PROMPT[:5]
    filters = {"top_p": 0.9}, {"top_k": 20, "repetition_penalty": 1.3}, {"min_p": 0.01, "frequency_penalty": 0.3}
    outputs = {
        "sample": [sample],
        "filters": engine.generate_batch([short] * 3, [replace(filtered, **each) for each in filters]),
        "dola": [engine.generate(short, replace(filtered, dola_layers=[0, 1, 2], repetition_penalty=1.2))],
        "beams": engine.beam_search(short, SamplingParams(max_tokens=4, ignore_eos=True), 2, length_penalty=0.7),
    }
    results = {
        name: [(each.token_ids, each.logprobs, each.top_logprobs, each.score) for each in completions]
        for name, completions in outputs.items()
    }
    results |= {"logits": sample.logits.tolist(), "perplexity": engine.perplexity(PROMPT[:20]).perplexity}
    digests = {name: digest(value) for name, value in results.items()}
    return {"ids": " ".join(map(str, sample.token_ids)), "logprobs": " ".join(map(repr, sample.logprobs[:3]))} | digests


def compute(case, **options):
    """The summary of one case, and the engine's statistics."""
    model, weights, cache_dtype, *adapted = case.split()
    options |= {"backend": "cpu", "weights": weights, "cache_dtype": cache_dtype, "max_seq_len": 288, "max_batch": 3}
    with tempfile.TemporaryDirectory() as folder:
        if is_tiny := model in CONFIGS:
            write_model(model, Path(folder))
        if adapted:
            options |= {"lora": write_adapter(model, *adapted, Path(folder, "adapter")), "max_loras": 1}
        with Engine.load(folder if is_tiny else model, **options) as engine:
            return (summarise if is_tiny else summarise_real)(engine), engine.stats()


def main(**options):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--renew", action="store_true")
    arguments, golden, wrong = parser.parse_args(), json.loads(GOLDEN.read_bytes()), []
    for case in REAL_CASES if arguments.real else CASES:
        found, stats = compute(case, **options)
        if arguments.renew:
            golden[case] = found
            GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")
        wrong += [f"{case}: {name}" for name, value in golden[case].items() if found[name] != value]
    if wrong:
        sys.exit("\n".join([f"On {stats['isa']}, these differ from {GOLDEN.name}:", *wrong]))
    print(stats["isa"], stats["compile"])


if __name__ == "__main__":
    main()
