"""The instruction sets that the kernels are built for. Building a wheel imports this, so it does not use PyTorch."""

import platform
from collections.abc import Mapping
from typing import NamedTuple


class Isa(NamedTuple):
    name: str
    flags: tuple[str, ...]  # These make the compiler target it.
    needs: tuple[str, ...] = ()  # What a CPU must have, by the names of `torch.cpu.get_capabilities`.

    def runs_on(self, capabilities: Mapping[str, object]) -> bool:
        return all(capabilities.get(name) for name in self.needs)


_V3 = ("avx2", "fma3", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512_f", "avx512_bw", "avx512_cd", "avx512_dq", "avx512_vl")

# Each list starts with the fastest.
X86 = (
    Isa("avx512", ("-march=x86-64-v4", "-mavx512vnni"), (*_V4, "avx512_vnni")),
    Isa("avx-vnni", ("-march=x86-64-v3", "-mavxvnni"), (*_V3, "avx_vnni")),
    Isa("avx2", ("-march=x86-64-v3",), _V3),
)
ARM = (
    Isa("neon-dotprod", ("-march=armv8.2-a+dotprod",), ("dot", "atomics")),
    Isa("neon", ("-march=armv8-a",)),
)
GENERIC = Isa("generic", ("-DLOCKSTEP_GENERIC",))
ISAS = {isa.name: isa for isa in (*X86, *ARM, GENERIC)}


def isas_of_this_architecture() -> tuple[Isa, ...]:
    return (*{"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), ()), GENERIC)
