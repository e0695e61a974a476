"""A checkpoint of random weights, so that any shape can be timed without a download."""

import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from lockstep.apps.bench.internals import Shape

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_POOL = 1_000_003  # Numbers drawn, then repeated: billions would take minutes. A prime, so that rows differ.


def write_random_checkpoint(config_file: Path, folder: Path) -> None:
    """In the config's dtype, or else bfloat16. One tensor to a shard, so that only one is ever in memory."""
    shapes, config = Shape.of(config_file).tensors(), json.loads(config_file.read_bytes())
    dtype = _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)
    size, free = dtype.itemsize * sum(map(math.prod, shapes.values())), shutil.disk_usage(folder).free
    if size > free:
        raise ValueError(
            f"the random weights need {size / 1e9:.3g} GB in {folder}, which has {free / 1e9:.3g}: set TMPDIR"
        )
    pool = (0.02 * torch.randn(_POOL, generator=torch.Generator().manual_seed(0))).to(dtype)
    shards = {name: f"model-{number:05}.safetensors" for number, name in enumerate(shapes)}
    for name, shape in shapes.items():
        count = math.prod(shape)
        values = pool.repeat(math.ceil(count / _POOL))[:count].view(shape)
        is_norm = len(shape) == 1 and name.endswith("weight")
        save_file({name: values + 1 if is_norm else values}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    shutil.copyfile(config_file, folder / "config.json")
