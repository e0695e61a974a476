"""Halves the time that Triton's interpreter takes, and changes nothing that it computes."""

import dataclasses
import importlib.util


def hasten(monkeypatch):
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_quickly(function, *arguments, **keywords):
        """The interpreter patches the whole language anew whenever a kernel calls a function. Once is enough."""
        if function in patched:
            return function.rewrite()(*arguments, **keywords)
        patched.add(function)
        return call(function, *arguments, **keywords)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)
    # It also repeats all integer arithmetic in 64 bits, for assertions that are off.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
