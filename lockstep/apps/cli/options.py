"""The arguments of `Engine.load` as flags. A command gets them all by taking a `LoadOptions` parameter."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from lockstep import Engine
from lockstep.apps.batch.text import STANDARD_INPUT, name_of
from lockstep.apps.cli.groups import panel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_flag = panel("Model")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """`Engine.load` checks the values."""

    model: Annotated[str, _flag("A hub name or a local folder.", "--model", "-m")] = DEFAULT_MODEL
    weights: Annotated[str, _flag("exact (as in the checkpoint), fp32, bf16, fp16, int8 or int4.")] = "exact"
    compile: Annotated[str, _flag("auto, eager, default, reduce-overhead, max-autotune or aot.")] = "auto"
    backend: Annotated[str, _flag("auto, reference, cpu or triton.")] = "auto"
    device: Annotated[str, _flag("auto, cpu, cuda or cuda:N.")] = "auto"
    max_batch: Annotated[int, _flag("How many sequences run at once.")] = 8
    max_seq_len: Annotated[int | None, _flag("Tokens in a sequence: 2048 or the model's limit, if unset.")] = None
    threads: Annotated[int | None, _flag("Compute threads: one for each usable core, if unset.")] = None
    draft: Annotated[str | None, _flag("Speculate with ngram, or with a smaller model of the same vocabulary.")] = None
    draft_weights: Annotated[str | None, _flag("The draft model's weight format: that of --weights, if unset.")] = None
    enable_prefix_caching: Annotated[bool, _flag("Reuse the common prefix of earlier requests.")] = True
    cache_dir: Annotated[str | None, _flag("The folder for compiled code.")] = None
    cache_dtype: Annotated[str, _flag("The precision of the KV cache: auto, fp32, bf16 or fp16.")] = "auto"
    prefill_chunk: Annotated[int, _flag("The most prompt tokens in one step.")] = 256
    tensor_parallel: Annotated[bool, _flag("Split the model over the ranks of torchrun.", "--tensor-parallel")] = False

    def arguments(self) -> dict[str, Any]:
        """The keywords for `Engine.load`, `model` included."""
        return asdict(self)

    def engine(self) -> Engine:
        return Engine.load(**self.arguments())

    def check_readable_by_all(self, path: Path) -> None:
        """Ranks must make the same calls, but only one of them would get what comes through a pipe."""
        if self.tensor_parallel and (path == STANDARD_INPUT or path.is_fifo() or path.is_char_device()):
            raise ValueError(
                f"with --tensor-parallel every rank needs the text, so it cannot come from {name_of(path)}"
            )
