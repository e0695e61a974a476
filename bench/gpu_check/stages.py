"""The stages, in order of value."""

from collections.abc import Iterable
from typing import NamedTuple

_HERE = "bench.gpu_check"


class Stage(NamedTuple):
    name: str
    work: str  # A generator of rows, by its dotted name. It is given a `Setting` and `arguments`.
    seconds: float  # Its time limit, in which waiting for other stages does not count.
    gigabytes: float  # The GPU memory that it needs.
    arguments: tuple[str, ...] = ()


STAGES = (
    Stage("kernels", f"{_HERE}.kernels.check", 240, 2),
    Stage("values", f"{_HERE}.engines.check_values", 330, 2),
    Stage("replay", f"{_HERE}.engines.check_replay", 150, 2),
    Stage("laws", f"{_HERE}.laws.check", 200, 2),
    Stage("sampler", f"{_HERE}.speed.time_samplers", 240, 2),
    Stage("decode-0.6B", f"{_HERE}.speed.time_lockstep", 300, 5, ("0.6B", "bf16")),
    Stage("decode-8B", f"{_HERE}.speed.time_lockstep", 330, 21, ("8B", "bf16")),
    Stage("transformers-0.6B", f"{_HERE}.speed.time_transformers", 360, 4, ("0.6B",)),
    Stage("transformers-8B", f"{_HERE}.speed.time_transformers", 360, 19, ("8B",)),
    *(
        Stage(f"modes-{mode}", f"{_HERE}.speed.time_mode", 330, 3, (mode,))
        for mode in ("eager", "default", "reduce-overhead", "max-autotune", "aot")
    ),
    *(
        Stage(f"modes-torchtune-{mode}", f"{_HERE}.speed.time_torchtune", 300, 3, (mode,))
        for mode in ("default", "reduce-overhead")
    ),
    Stage("decode-8B-int4", f"{_HERE}.speed.time_lockstep", 330, 10, ("8B", "int4")),
    Stage("decode-8B-int8", f"{_HERE}.speed.time_lockstep", 330, 13, ("8B", "int8")),
)


def pick(names: Iterable[str]) -> list[Stage]:
    """Each of `names` is a stage's, or else the start of several, such as "modes"."""
    picked: set[Stage] = set()
    for name in names:
        found = [stage for stage in STAGES if stage.name == name]
        found = found or [stage for stage in STAGES if stage.name.startswith(f"{name}-")]
        if not found:
            raise ValueError(f"there is no stage {name!r}; there are {', '.join(stage.name for stage in STAGES)}")
        picked.update(found)
    return [stage for stage in STAGES if stage in picked]
