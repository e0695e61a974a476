"""The options of `Engine.load`. The method's signature and the command line's flags both come from here."""

import os
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch

from lockstep.engine.runner.modes import COMPILE_MODES
from lockstep.kernels.ops.attention import CACHE_FORMATS
from lockstep.models.checkpoint.folder import ModelSource
from lockstep.models.checkpoint.gguf.files import check_gguf_file
from lockstep.models.checkpoint.hub import Token, check_revision, check_token
from lockstep.models.checkpoint.tokenizer_sources import TokenizerSource
from lockstep.models.storage import WEIGHTS
from lockstep.support.checks import check_settings, flag, integer, one_of, setting

_count = partial(integer, least=1)


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `Engine.load`, checked. docs/api.md describes each of them."""

    model: ModelSource
    _: KW_ONLY
    revision: str | None = setting(None, check_revision, "A hub model's branch, tag or commit: main, if unset.")
    token: Token = setting(
        None, check_token, "The hub's access token: HF_TOKEN or that of the login, if unset.", repr=False
    )
    gguf_file: str | None = setting(
        None, check_gguf_file, "The GGUF file to load from the model's repository or folder."
    )
    tokenizer: TokenizerSource | None = setting(
        None, None, "A hub name or a folder to take the tokenizer and chat template from: the model, if unset."
    )
    weights: str = setting(
        "exact", one_of(WEIGHTS), "exact (as in the checkpoint), fp32, bf16, fp16, int8, int6 or int4."
    )
    compile: str = setting(
        "auto", one_of(COMPILE_MODES), "auto, eager, replay, default, reduce-overhead, max-autotune or aot."
    )
    backend: str = setting("auto", None, "auto, reference, cpu or triton.")
    device: str | torch.device = setting("auto", None, "auto, cpu, cuda or cuda:N.")
    max_batch: int = setting(8, partial(_count, most=4096), "How many sequences step together.")
    max_seq_len: int | None = setting(
        None, _count, "Tokens in a sequence: the model's limit or what the KV cache holds, if unset."
    )
    kv_cache_memory_bytes: int | None = setting(
        None, _count, "The size of the KV cache: enough for a batch or for one sequence of full length, if unset."
    )
    threads: int | None = setting(
        None, partial(_count, most=1024), "Compute threads: one for each usable core, if unset."
    )
    draft: ModelSource | None = setting(
        None, None, "Speculate with ngram, or with a smaller model that has the same tokenizer."
    )
    draft_weights: str | None = setting(
        None, lambda name, value: one_of(WEIGHTS)(name, value) if value else None,
        "The draft model's weight format: that of --weights, if unset.",
    )  # fmt: skip
    lora: str | os.PathLike[str] | None = setting(
        None, None, "A PEFT adapter's folder or hub name, for the requests that name no adapter."
    )
    max_loras: int = setting(8, partial(integer, most=1024), "How many LoRA adapters can be loaded at once.")
    max_lora_rank: int = setting(64, partial(_count, most=1024), "The highest rank of a LoRA adapter.")
    enable_prefix_caching: bool = setting(True, flag, "Reuse the common prefix of earlier requests.")
    cache_dir: str | os.PathLike[str] | None = setting(None, None, "The folder for compiled code.")
    cache_dtype: str = setting(
        "auto", one_of(("auto", *CACHE_FORMATS)), "The precision of the KV cache: auto, fp32, bf16, fp16 or int8."
    )
    prefill_chunk: int | None = setting(
        None, _count, "The most prompt tokens in one step: 256 on a CPU and 2048 on a GPU, if unset."
    )
    invariant: bool = setting(True, flag, "On a GPU, keep results exact in any batch. Off, the vendor's products run.")
    tensor_parallel: bool = setting(False, flag, "Split the model over the ranks of torchrun.")

    def __post_init__(self) -> None:
        check_settings(self)
