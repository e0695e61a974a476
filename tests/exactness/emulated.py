"""golden.py, with every C++ op sent to op_server.cpp. The arguments are the command that starts that program.

All numbers are 8 bytes. A call is the length of the op's name, the name, and the arguments. Before a tensor comes its
use: 0 if it is absent, 1 if it is read, or 2 if it is written. A tensor is its type, rank, sizes and bytes. The answer
is the tensors that were written, and then the results.
"""

import struct
import subprocess
import sys
from functools import partial

import torch

from lockstep.kernels.cpu import loading
from tests.exactness import golden

# These are in the order of `Type` in tensor.h.
TYPES = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool, torch.int8


def integers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def bytes_of(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy()


def receive_tensor(pipe):
    type, rank = struct.unpack("<2q", pipe.read(16))
    tensor = torch.empty(struct.unpack(f"<{rank}q", pipe.read(8 * rank)), dtype=TYPES[type])
    assert pipe.readinto(bytes_of(tensor)) == tensor.nbytes
    return tensor


def call(server, schema, *arguments):
    name, send, written = schema.name.removeprefix("lockstep::").encode(), server.stdin.write, []
    send(integers(len(name)) + name)
    for parameter, value in zip(schema.arguments, arguments, strict=True):
        if isinstance(value, torch.Tensor):
            send(integers(1 + parameter.is_write, TYPES.index(value.dtype), value.ndim, *value.shape))
            send(bytes_of(value))
            written += [value] * parameter.is_write
        else:
            send(struct.pack("<d", value) if isinstance(value, float) else integers(value or 0))
    server.stdin.flush()
    for tensor in written:
        tensor.copy_(receive_tensor(server.stdout))
    results = [receive_tensor(server.stdout) for _ in schema.returns]
    return results[0] if len(results) == 1 else results


if __name__ == "__main__":
    command, sys.argv[1:] = sys.argv[1:], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        loading._loaded = server.stdout.readline().decode().strip()  # So this machine's kernels are never loaded.
        library = torch.library.Library("lockstep", "IMPL")
        library.impl("set_threads", lambda threads: None, "CompositeExplicitAutograd")
        for schema in torch._C._jit_get_all_schemas():
            if schema.name.startswith("lockstep::cpu_"):
                library.impl(schema.name, partial(call, server, schema), "CPU")
        golden.main(compile="eager", threads=1, max_loras=0)  # Room for adapters would travel with every call.
