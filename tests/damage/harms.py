"""Random damage to one file. Nothing here uses Lockstep's readers.

A function takes a generator and the file's bytes, and gives a `Harm`. Its `places` say what a reader could take for an
honest change, such as "weights" or the name of a key. It has none if the file is no longer a valid one.
"""

import json
import math
import struct
from typing import NamedTuple

import safetensors.torch
import torch

EXTREMES = (0, 1, -1, 2, 3, 1000, 65_536, 10**6, 2**31 - 1, 2**31, 2**32, 10**12, 2**63 - 1, 2**64, -(2**63), 10**400)
_FRACTIONS = (0.5, -0.5, 1e-320, 1e-40, 1e39, 1e308, math.nan, math.inf, -math.inf)
_OTHERS = (None, True, False, "", "x", "\ud800", "(", [], [None], [1], ["x"], [[]], [{}], {}, {"x": 1}, {"1": None})
_DTYPES = (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.uint8, torch.bool)


class Harm(NamedTuple):
    description: str
    content: bytes | None  # With None the file is gone.
    places: frozenset[str] = frozenset()


def poisoned(value, is_scale):
    """The places for a value that is not finite. An infinite weight can be a valid one, as before a sigmoid."""
    return [] if is_scale else ["a weight that is NaN" if math.isnan(value) else "weights"]


def harm_bytes(random, data, start=0, stop=None):
    """Cut the file short, or change, add or drop some bytes, beginning somewhere from `start` to `stop`."""
    at, length = random.randrange(start, stop or len(data)), random.choice([1, 2, 8, 64, 4096])
    length = min(length, len(data) - at)
    choices = {
        "flip a bit": (1, bytes([data[at] ^ 1 << random.randrange(8)])),
        "replace a byte": (1, random.randbytes(1)),
        f"zero {length} bytes": (length, bytes(length)),
        f"scramble {length} bytes": (length, random.randbytes(length)),
        f"drop {length} bytes": (length, b""),
        f"add {length} bytes": (0, random.randbytes(length)),
        "truncate": (len(data), b""),
    }
    [(action, (dropped, added))] = random.choices(list(choices.items()), [6, 2, 2, 1, 1, 1, 1])
    return Harm(f"{action} at {at}", data[:at] + added + data[at + dropped :])


def harm_json(random, data):
    harm = harm_bytes(random, data) if random.random() < 0.2 else _harm_value(random, data)
    try:
        return harm._replace(places=frozenset(_changed_keys(json.loads(data), json.loads(harm.content))))
    except ValueError:
        return harm


def _harm_value(random, data):
    """Walk down from the top to some value, and drop or replace it."""
    owner = top = [json.loads(data)]
    key, path = 0, []
    while isinstance(inner := owner[key], dict | list) and inner and random.random() < (0.75 if path else 0.98):
        owner, key = inner, random.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        path.append(key)
    if path and random.random() < 0.2:
        del owner[key]
        return Harm(f"drop {path}", json.dumps(top[0]).encode())
    is_number = type(owner[key]) in (int, float) and random.random() < 0.6
    owner[key] = random.choice(EXTREMES + _FRACTIONS if is_number else _OTHERS + EXTREMES[:4])
    return Harm(f"set {path} to {owner[key]!r:.30}", json.dumps(top[0]).encode())


def _changed_keys(old, new):
    """A key whose value took another type gets a "?" before it. Null counts as absent, and a flag as a number."""
    if not isinstance(new, dict):
        return
    for key in old.keys() | new.keys():
        if (before := old.get(key)) != (after := new.get(key)):
            kinds = {float if type(value) in (int, bool) else type(value) for value in (before, after)}
            yield key if len(kinds - {type(None)}) == 1 else f"?{key}"


def harm_safetensors(random, data):
    end = 8 + int.from_bytes(data[:8], "little")
    match random.randrange(8):
        case 0:
            size = random.choice(EXTREMES) % 2**64
            return Harm(f"give the header {size} bytes", struct.pack("<Q", size) + data[8:])
        case 1:
            return harm_bytes(random, data, 0, end - 1)
        case 2:
            harm = harm_bytes(random, data, end)
            return harm._replace(places=frozenset(["weights"] if len(harm.content) == len(data) else []))
        case 3:
            description, header, _ = _harm_value(random, data[8:end])
            return Harm(f"in the header, {description}", struct.pack("<Q", len(header)) + header + data[end:])
    tensors, metadata = safetensors.torch.load(data), json.loads(data[8:end]).get("__metadata__")
    if metadata and random.random() < 0.3:
        key = random.choice(sorted(metadata))
        description, text, _ = harm_bytes(random, metadata[key].encode())
        metadata[key] = text.decode(errors="replace")
        return Harm(f"in {key}, {description}", safetensors.torch.save(tensors, metadata))
    description, places = _harm_tensor(random, tensors)
    return Harm(description, safetensors.torch.save(tensors, metadata), frozenset(places))


def _harm_tensor(random, tensors):
    name = random.choice(sorted(tensors))
    tensor, action = tensors.pop(name), random.choice(["drop", "reshape", "convert", "poison"])
    if action == "reshape":
        flat = tensor.flatten()
        shapes = (
            tensor[:-1],
            tensor[..., :0],
            tensor[None],
            flat,
            flat[0],
            flat.view(tensor.shape[::-1]),
            flat.repeat(2),
        )
        tensors[name] = random.choice(shapes).clone()
        return f"give {name} the shape {list(tensors[name].shape)}", []
    if action == "convert":
        tensors[name] = tensor.to(dtype := random.choice(_DTYPES))
        return f"convert {name} to {dtype}", ["weights"] if dtype.is_floating_point and dtype.itemsize > 1 else []
    if action == "poison" and tensor.is_floating_point():
        value, tensors[name] = random.choice([math.nan, math.inf, -math.inf]), tensor
        tensor.view(-1)[random.randrange(tensor.numel())] = value
        return f"put {value} into {name}", poisoned(value, name.endswith(".scales"))
    return f"drop {name}", []
