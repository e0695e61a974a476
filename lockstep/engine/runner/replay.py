"""The step as a recorded list of kernel calls, which C++ runs again for each pass. Nothing is compiled.

Usually the whole list is one program. An operator that is written in Python, such as a sum over ranks, cuts it:

    program ── sum_over_ranks ── program ── sum_over_ranks ── program ── merge_draws
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.engine.runner.passes import Buffers
from lockstep.engine.runner.recording import Call, Recording, Variable, as_tuple, record
from lockstep.engine.runner.step import PLAIN_OUTPUTS, StepFunction
from lockstep.kernels import library
from lockstep.models.inputs import Size, StepInputs


class ReplayedStep:
    """A recorded step. It holds the weights and the cache by address, so it sees updates to them."""

    def __init__(self, step: StepFunction) -> None:
        # A pass without tokens makes every call, but it reads no weights and waits for no other rank.
        recording = record(step, Buffers(Size(0, 0, 0), torch.device("cpu")).tensors)
        self._plain, self._with_states = Replay(recording.only(PLAIN_OUTPUTS)), Replay(recording)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (self._with_states if StepInputs(*inputs).state_rows.numel() else self._plain)(inputs)


class _Stage(NamedTuple):
    run: Callable[[list[Tensor]], Sequence[Tensor]]
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    spent: set[Variable]  # No later stage reads these.


class Replay:
    def __init__(self, recording: Recording) -> None:
        self._inputs, self._outputs = recording.inputs, recording.outputs
        self._stages: list[_Stage] = []
        needed = set(recording.outputs)
        for calls in reversed(_cut(recording.calls)):
            reads = {variable for call in calls for variable in call.reads}
            results = [variable for call in calls for variable in call.results]
            inputs = sorted(reads.difference(results))
            if calls[0].is_native:
                results = [variable for variable in results if variable in needed]
                run: Callable[..., Any] = _Program(Recording(inputs, calls, results))
            else:
                run = partial(_call_in_python, calls[0], inputs)
            self._stages.insert(0, _Stage(run, inputs, results, set(inputs) - needed))
            needed.update(inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for stage in self._stages:
            values.update(zip(stage.outputs, stage.run([values[each] for each in stage.inputs]), strict=True))
            for variable in stage.spent:
                del values[variable]
        return [values[variable] for variable in self._outputs]


def _cut(calls: Sequence[Call]) -> list[list[Call]]:
    """Each run of C++ calls, and each other call alone."""
    runs: list[list[Call]] = []
    for call in calls:
        if runs and call.is_native and runs[-1][0].is_native:
            runs[-1].append(call)
        else:
            runs.append([call])
    return runs


def _call_in_python(call: Call, variables: Sequence[Variable], inputs: list[Tensor]) -> Sequence[Tensor]:
    values = dict(zip(variables, inputs, strict=True))
    return as_tuple(call.op(*(values[each] if isinstance(each, Variable) else each for each in call.arguments)))


class _Program:
    """A recording of C++ calls, handed over in the form that kernels/cpu/csrc/program.h describes."""

    def __init__(self, recording: Recording) -> None:
        operands = [operand for call in recording.calls for operand in _operands(call)]
        unique = dict.fromkeys(operands)
        constants = {kind: [value for own, value in unique if own is kind] for kind in (Tensor, int, float)}
        variables = [*recording.inputs, *(variable for call in recording.calls for variable in call.results)]
        by_kind: dict[Any, Sequence[Any]] = {None: [None], **constants, Variable: variables}
        order = [(kind, value) for kind, values in by_kind.items() for value in values]
        slots = {operand: slot for slot, operand in enumerate(order)}
        self._number = torch.ops.lockstep.open_program(
            *constants.values(),
            len(recording.inputs),
            [call.op.name().removeprefix("lockstep::") for call in recording.calls],
            [slots[operand] for operand in operands],
            [slots[Variable, variable] for variable in recording.outputs],
        )
        self._run = torch.ops.lockstep.run_program.default
        weakref.finalize(self, torch.ops.lockstep.close_program, self._number)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return library.call(self._run, self._number, inputs)


def _operands(call: Call) -> Iterator[tuple[type | None, Any]]:
    """Each argument with its kind. Python lets an integer stand for a float, so the schema decides between those."""
    for parameter, value in zip(call.op._schema.arguments, call.arguments, strict=True):
        if value is None or isinstance(value, Variable | Tensor):
            yield None if value is None else Variable if isinstance(value, Variable) else Tensor, value
        else:
            kind = float if isinstance(parameter.type, torch.FloatType) else int
            yield kind, kind(value)
