"""The stages, in order of value."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_HERE = "bench.gpu_check"


class Stage(NamedTuple):
    name: str
    work: str  # A generator of rows, by its dotted name. It is given a `Setting` and `arguments`.
    seconds: float  # Its time limit, in which waiting for other stages does not count.
    gigabytes: float  # The GPU memory that it needs.
    arguments: tuple[str, ...] = ()


_TUNERS = 4

STAGES = (
    Stage("kernels-dense", f"{_HERE}.kernels.check_dense", 330, 2),
    Stage("kernels-attention", f"{_HERE}.kernels.check_attention", 330, 2),
    Stage("kernels-others", f"{_HERE}.kernels.check_others", 330, 2),
    *(
        Stage(f"kernels-quantized-{half + 1}", f"{_HERE}.kernels.check_quantized", 400, 2, (str(half),))
        for half in (0, 1)
    ),
    Stage("values", f"{_HERE}.values.check", 330, 2),
    *(Stage(f"laws-{shape}", f"{_HERE}.laws.check", 330, 2, (shape,)) for shape in ("dense", "mixture", "hybrid")),
    Stage("replay", f"{_HERE}.replay.check", 330, 2),
    Stage("decode-8B", f"{_HERE}.speed.time_lockstep", 300, 21, ("8B", "bf16")),
    Stage("decode-0.6B", f"{_HERE}.speed.time_lockstep", 300, 4, ("0.6B", "bf16")),
    Stage("decode-8B-int4", f"{_HERE}.speed.time_lockstep", 300, 10, ("8B", "int4")),
    Stage("sampler", f"{_HERE}.speed.time_samplers", 240, 2),
    Stage("loading", f"{_HERE}.values.check_loading", 330, 4),
    Stage("vendor-0.6B", f"{_HERE}.speed.time_lockstep", 300, 4, ("0.6B", "bf16", "vendor")),
    Stage("vendor-8B", f"{_HERE}.speed.time_lockstep", 300, 21, ("8B", "bf16", "vendor")),
    # These stop by themselves, when they have used their share of the check's time.
    *(
        Stage(f"tiles-{share + 1}", f"{_HERE}.tuning.tune", math.inf, 4, (str(share), str(_TUNERS)))
        for share in range(_TUNERS)
    ),
    *(
        Stage(f"modes-{mode}", f"{_HERE}.speed.time_mode", 330, 3, (mode,))
        for mode in ("replay", "eager", "default", "reduce-overhead", "max-autotune", "aot")
    ),
    Stage("transformers-0.6B", f"{_HERE}.speed.time_transformers", 360, 4, ("0.6B",)),
    Stage("transformers-8B", f"{_HERE}.speed.time_transformers", 360, 19, ("8B",)),
    Stage("decode-8B-int8", f"{_HERE}.speed.time_lockstep", 300, 13, ("8B", "int8")),
    *(
        Stage(f"modes-torchtune-{mode}", f"{_HERE}.speed.time_torchtune", 300, 3, (mode,))
        for mode in ("default", "reduce-overhead")
    ),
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
