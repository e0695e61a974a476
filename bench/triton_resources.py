"""Compiles the Triton kernels for GPUs that need not be present, and reports what each one uses.

    python -m bench.triton_resources [--target sm_90 ...] [--case qwen ...] [--json]

The ops are called as a model calls them, so each kernel is specialised as it would be on the GPU. The exit status is
1 if some kernel has a fault. All the cases take about ten minutes for each target.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"  # Before Triton is imported.

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import lockstep.kernels.triton  # noqa: F401
from bench.triton_cases import cases

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Usage(NamedTuple):
    case: str
    kernel: str
    target: str
    registers: int  # Per thread; on AMD, vector registers.
    spilled: int  # Bytes per thread.
    shared: int  # Bytes per program.
    regroups: bool  # See `regroups`.

    @property
    def has_fault(self) -> bool:
        most_shared = 64 if self.target == "gfx942" else 99  # Every NVIDIA GPU since Ampere has so many KiB.
        return bool(self.spilled) or self.shared > most_shared * 1024 or self.regroups


class AbsentGPU:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> object:
        return self.target.arch  # Triton keeps one cache of kernels for each.

    def get_current_stream(self, device: object) -> None:
        return None


def compile_launches(run: Callable[[], None], target: GPUTarget) -> list[CompiledKernel]:
    """The kernels that `run` would launch."""
    kernels, launch = [], triton.JITFunction.run

    def compile_only(kernel: triton.JITFunction, *arguments: Any, **options: Any) -> None:
        kernels.append(launch(kernel, *arguments, **options | {"warmup": True}))

    triton.runtime.driver.set_active(AbsentGPU(target))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        run()
    return kernels


def registers_and_spills(kernel: CompiledKernel) -> tuple[int, int]:
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.check_output(command, text=True)
        fields = "REG", "STACK"
    else:
        report, fields = kernel.asm["amdgcn"], (r"\.vgpr_count", r"\.private_segment_fixed_size")
    registers, spilled = (max(map(int, re.findall(rf"{field}:\s*(\d+)", report))) for field in fields)
    return registers, spilled


def regroups(kernel: CompiledKernel) -> bool:
    """Whether a product in bf16 could give other bits than in another tile.

    Matrix instructions agree if each sums neighbouring columns. Triton leaves those instructions for some small tiles,
    and it deals the columns out differently if a thread holds more than four in a row.
    """
    operands = re.findall(r"xbf16, #ttg\.dot_op<\{opIdx = \d, parent = #\w+(?:, kWidth = (\d+))?", kernel.asm["ttgir"])
    return any(not width or int(width) > 4 for width in operands)


def measure(targets: list[str], patterns: list[str]) -> Iterator[Usage]:
    for case, run in cases():
        if any(pattern.lower() in case.lower() for pattern in patterns):
            for target in targets:
                for kernel in compile_launches(run, TARGETS[target]):
                    sizes = *registers_and_spills(kernel), kernel.metadata.shared
                    yield Usage(case, kernel.name.strip("_"), target, *sizes, regroups(kernel))


def table(usages: list[Usage], targets: list[str]) -> Iterator[str]:
    """Markdown. The light kernels get one line each, with their largest figures over all cases."""
    lines: dict[tuple[str, str], list[Usage]] = {}
    for usage in usages:
        lines.setdefault((usage.kernel, usage.case if usage.kernel in ("attend", "product") else "all"), []).append(
            usage
        )
    yield "| Kernel | Case | " + " | ".join(targets) + " |"
    yield "|---" * (2 + len(targets)) + "|"
    for (kernel, case), line in sorted(lines.items(), key=lambda item: (item[0][1] != "all") * item[0][0]):
        cells = []
        for target in targets:
            figures = (usage[3:6] for usage in line if usage.target == target)
            registers, spilled, shared = map(max, zip(*figures, strict=True))
            cells.append(f"{registers} / {spilled} / {shared / 1024:.1f}")
        yield f"| `{kernel}` | {case} | " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Registers / spilled bytes / KiB of shared memory, by kernel.")
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--case", nargs="+", default=[""], help="only the cases whose names contain one of these")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    usages = list(measure(options.target, options.case))
    if options.json:
        print(json.dumps([usage._asdict() for usage in usages]))
    else:
        print("\n".join(table(usages, options.target)))
    if faults := [usage for usage in usages if usage.has_fault]:
        sys.exit("\n".join(map(str, faults)))


if __name__ == "__main__":
    main()
