"""Random damage to a GGUF file, which the `gguf` package takes apart so that each field is as likely to be hit."""

import math
import struct
from itertools import accumulate
from typing import NamedTuple

import gguf
from gguf import GGUFValueType as Kind

from tests.damage.harms import EXTREMES, Harm, harm_bytes, poisoned

_HALF_SCALES = {"Q8_0": 34, "Q4_0": 18}  # Each block of so many bytes begins with a float16 scale.


class _Tensor(NamedTuple):
    sizes: list[int]
    type: gguf.GGMLQuantizationType
    data: bytes


class GgufHarms:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        self._keys = {key: [part.tobytes() for part in field.parts[2:]] for key, field in fields.items()}
        self._tensors = {
            each.name: _Tensor(each.shape.tolist(), each.tensor_type, each.data.tobytes()) for each in reader.tensors
        }
        self._fields = list(_fields(self._keys, self._tensors))
        assert _joined(self._keys, self._tensors) == path.read_bytes()

    def __call__(self, random, data):
        [harm] = random.choices([self._harm_field, self._harm_key, self._harm_tensor], [3, 3, 2])
        return harm(random, data)

    def _harm_field(self, random, data):
        """Damage in place. A place is chosen first, and then one of its fields, of which a vocabulary has hundreds."""
        place = random.choice(sorted({place for place, _ in self._fields}))
        starts = list(accumulate((len(field) for _, field in self._fields), initial=0))
        spans = [(own, start, start + len(field)) for (own, field), start in zip(self._fields, starts, strict=False)]
        start, stop = random.choice([(start, stop) for own, start, stop in spans if own == place and start < stop])
        if stop - start in (4, 8) and random.random() < 0.5:
            number = random.choice([*EXTREMES, int.from_bytes(data[start:stop], "little") - 1]) % 256 ** (stop - start)
            harm = Harm(
                f"write {number} at {start}", data[:start] + number.to_bytes(stop - start, "little") + data[stop:]
            )
        else:
            harm = harm_bytes(random, data, start, stop)
        is_whole = len(harm.content) == len(data)
        places = (own for own, start, stop in spans if is_whole and harm.content[start:stop] != data[start:stop])
        return Harm(f"in {place}, {harm.description}", harm.content, frozenset(places))

    def _harm_key(self, random, _):
        keys = dict(self._keys)
        key = random.choice(list(keys))
        old = keys.pop(key)
        if random.random() < 0.2:
            return Harm(f"drop {key}", _joined(keys, self._tensors), frozenset([key]))
        kind, values = random.choice(list(_VALUES.items()))
        value = random.choice(values)
        if random.random() < 0.25:
            count = random.choice([0, 1, 2, 7])
            keys[key] = [struct.pack("<I", Kind.ARRAY), struct.pack("<IQ", kind, count), _packed(kind, value) * count]
            value = [value] * count
        else:
            keys[key] = [struct.pack("<I", kind), _packed(kind, value)]
        place = key if _sort(old) == _sort(keys[key]) else f"?{key}"
        return Harm(f"set {key} to {value!r:.40}", _joined(keys, self._tensors), frozenset([place]))

    def _harm_tensor(self, random, _):
        tensors = dict(self._tensors)
        name = random.choice(list(tensors))
        (sizes, kind, data), places = tensors[name], []
        action = random.choice(["drop", "reshape", "retype", "poison"])
        if action == "drop":
            del tensors[name]
            places = [f"no {name}"]
        elif action == "reshape":
            *inner, rows = sizes
            shapes = [sizes[::-1], [math.prod(sizes)], [*sizes, 1], [1, *sizes], [*inner, 1], [*inner, rows * 2]]
            tensors[name] = _resized(sizes := random.choice(shapes), kind, data)
            action, places = f"give the sizes {sizes} to", [f"the rows of {name}"] if sizes[:-1] == inner else []
        elif action == "retype":
            tensors[name] = _resized(sizes, kind := random.choice(list(gguf.GGMLQuantizationType)), data)
            action, places = f"give the type {kind.name} to", ["weights"]
        else:
            value = random.choice([math.nan, math.inf, -math.inf])
            number = struct.pack("<f" if kind.name == "F32" else "<e", value)
            at = random.randrange(0, len(data), _HALF_SCALES.get(kind.name, len(number)))
            tensors[name] = _Tensor(sizes, kind, data[:at] + number + data[at + len(number) :])
            action, places = f"put {value} into", poisoned(value, kind.name in _HALF_SCALES)
        return Harm(f"{action} {name}", _joined(self._keys, tensors), frozenset(places))


_VALUES = {
    Kind.INT64: [number for number in EXTREMES if number < 2**63],
    Kind.UINT64: [0, 1, 2, 3, 5, 8, 16, 64, 2**64 - 1],
    Kind.FLOAT64: [0, 0.5, -1, 1e-320, 1e-40, 1e39, 1e308, math.nan, math.inf],
    Kind.BOOL: [False, True],
    Kind.STRING: ["", "x", "a b", "llama", "{{"],
}


def _packed(kind, value):
    if kind == Kind.STRING:
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack({Kind.INT64: "<q", Kind.UINT64: "<Q", Kind.FLOAT64: "<d", Kind.BOOL: "?"}[kind], value)


def _sort(value):
    """Whether a value is text. A number may stand for a flag, or for a list with one for each layer."""
    return Kind.STRING in (value[0][0], value[0][0] == Kind.ARRAY and value[1][0])


def _resized(sizes, kind, data):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    length = math.prod(sizes) // block * size
    return _Tensor(sizes, kind, (data * (length // len(data) + 1))[:length])


def _fields(keys, tensors):
    """Each field of the file in order, with the place that it belongs to."""
    header = [("the start", b"GGUF"), ("the start", struct.pack("<I", 3))]
    header += [
        ("the count of tensors", struct.pack("<Q", len(tensors))),
        ("the count of keys", struct.pack("<Q", len(keys))),
    ]
    for key, value in keys.items():
        header += [(key, field) for field in (struct.pack("<Q", len(key)), key.encode(), *value)]
    offset, padded = 0, [data + bytes(-len(data) % 32) for _, _, data in tensors.values()]
    for (name, (sizes, kind, _)), data in zip(tensors.items(), padded, strict=True):
        header += [("a length of a name", struct.pack("<Q", len(name))), ("a tensor's name", name.encode())]
        header += [("a count of sizes", struct.pack("<I", len(sizes)))]
        header += [("a size", struct.pack("<Q", size)) for size in sizes]
        header += [("a tensor's type", struct.pack("<I", kind)), ("an offset", struct.pack("<Q", offset))]
        offset += len(data)
    yield from header
    yield "the start", bytes(-sum(len(field) for _, field in header) % 32)
    yield from (("weights", data) for data in padded)


def _joined(keys, tensors):
    return b"".join(field for _, field in _fields(keys, tensors))
