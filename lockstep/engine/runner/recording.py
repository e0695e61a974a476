"""Records the operators that one eager pass of a step calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode, resolve_name

from lockstep.engine.runner.step import StepFunction

# Besides calling Lockstep's operators, a step may only ask its tensors what they are.
_QUESTIONS = {f"torch.Tensor.{name}.__get__" for name in ("shape", "ndim", "dtype", "device")}


class Variable(NamedTuple):
    """A tensor that each pass has anew. The inputs have the first numbers, and then come the results in turn."""

    number: int


class Call(NamedTuple):
    op: OpOverload
    arguments: tuple[Any, ...]  # All but a `Variable` is the same in every pass: a weight, a cache or an option.
    results: tuple[Variable, ...]

    @property
    def is_native(self) -> bool:
        """Whether it goes to the C++ kernels."""
        return self.op.name().startswith("lockstep::cpu_")

    @property
    def reads(self) -> list[Variable]:
        return [argument for argument in self.arguments if isinstance(argument, Variable)]


class Recording(NamedTuple):
    inputs: Sequence[Variable]
    calls: Sequence[Call]
    outputs: Sequence[Variable]

    def only(self, outputs: int) -> "Recording":
        """Keep the first `outputs`, and the calls that those or the cache depend on."""
        needed, calls = set(self.outputs[:outputs]), []
        for call in reversed(self.calls):
            if call.op._schema.is_mutable or needed.intersection(call.results):
                needed.update(call.reads)
                calls.append(call)
        return Recording(self.inputs, calls[::-1], self.outputs[:outputs])


def record(step: StepFunction, inputs: Sequence[Tensor]) -> Recording:
    """Run `step` once. As for `torch.compile`, the calls that it makes must not depend on its inputs' sizes."""
    recorder = _Recorder()
    variables = tuple(map(recorder.name, inputs))
    with recorder:
        outputs = step(*inputs)
    return Recording(variables, recorder.calls, [recorder.variables[output] for output in outputs])


class _Recorder(TorchFunctionMode):
    """Notes the operator calls of its own thread, but not those that an operator makes inside."""

    def __init__(self) -> None:
        super().__init__()
        self.variables: dict[Tensor, Variable] = {}
        self.calls: list[Call] = []

    def name(self, tensor: Tensor) -> Variable:
        return self.variables.setdefault(tensor, Variable(len(self.variables)))

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:  # fmt: skip
        if not isinstance(function, OpOverload) or function.namespace != "lockstep":
            if (name := resolve_name(function)) in _QUESTIONS:
                return function(*arguments)
            raise RuntimeError(f"a replayed step may call only Lockstep's operators, and this one calls {name}")
        if keywords or len(arguments) != len(function._schema.arguments):
            raise RuntimeError(f"a replayed step must give {function} all of its arguments, by position")
        result = function(*arguments)
        given = tuple(self.variables.get(each, each) if isinstance(each, Tensor) else each for each in arguments)
        self.calls.append(Call(function, given, tuple(map(self.name, as_tuple(result)))))
        return result


def as_tuple(result: Tensor | Sequence[Tensor] | None) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result or ())
