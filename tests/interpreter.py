"""Takes the bookkeeping out of Triton's interpreter, which is most of its time. Nothing that it computes changes."""

import dataclasses
import importlib.util
import operator


def hasten(monkeypatch):
    if importlib.util.find_spec("triton") is None:
        return
    from triton.language import core
    from triton.runtime import interpreter

    _patch_the_language_once(monkeypatch, interpreter)
    _describe_each_type_once(monkeypatch, interpreter, core)
    # It repeats all integer arithmetic in 64 bits, for assertions that are off.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def _patch_the_language_once(monkeypatch, interpreter):
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_quickly(function, *arguments, **keywords):
        """The interpreter patches the whole language anew whenever a kernel calls a function. Once is enough."""
        if function in patched:
            return function.rewrite()(*arguments, **keywords)
        patched.add(function)
        return call(function, *arguments, **keywords)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)


def _describe_each_type_once(monkeypatch, interpreter, core):
    """Every operation makes several types and tensors, and each of them checks and wraps its shape afresh."""
    make_block, make_tensor, to_numpy = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = to_numpy(type)
        return numpy_types[type.name]

    monkeypatch.setattr(core.block_type, "__init__", block)
    monkeypatch.setattr(core.tensor, "__init__", tensor)
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_type)
