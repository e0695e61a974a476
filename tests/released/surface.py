"""Describes the public surface as lines of text, and finds what a later surface has broken.

Most lines are plain facts, which a later version must repeat. Signatures and flags may also grow:

    Engine.decode(ids, skip_special_tokens=False)   may gain optional parameters
    lockstep generate --max-batch VALUE = 8         must keep its default
    lockstep quantize --output VALUE required       may gain a default
    stats has weight_bytes                          must stay as it is
"""

import ast
import dataclasses
import inspect
import re
from unittest.mock import patch

import typer.core

import lockstep
from tests.released.support import QUICK, run, run_module

# Users are handed these objects and never construct them, so their constructors are internal.
_MADE_BY_LOCKSTEP = {"AsyncStream", "Engine", "Strategy", "StrategyStep", "Stream", "TransformerDecoder"}
_PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__", "__aenter__", "__aexit__", "__aiter__", "__anext__"}
_SIGNATURE = re.compile(r"((?:async |classmethod )*[\w.]+)\((.*)\)")


def signature_line(name, function, *, skip_self=False):
    """Write a signature without its annotations, whose spelling differs between Python versions."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in list(inspect.signature(function).parameters.values())[skip_self:]
        if not (parameter.name.startswith("_") and parameter.default is not parameter.empty)
    ]
    text = re.sub(r"=<[^>]*>+", "=...", str(inspect.Signature(parameters)))  # Some defaults have no literal.
    return f"{'async ' * inspect.iscoroutinefunction(function)}{name}{text}"


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "lockstep"


def describe_class(name, kind, *, inherited):
    """Yield a class's lines. With `inherited`, members that come from other libraries count too."""
    has_constructor = name not in _MADE_BY_LOCKSTEP and not issubclass(kind, Exception)
    yield signature_line(name, kind) if has_constructor else f"{name} is a class"
    for base in kind.__mro__[1:]:
        if not _is_ours(base) and base is not object and base.__module__ not in ("abc", "typing"):
            yield f"{name} is a subclass of {base.__name__}"
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    members = {member for base in kind.__mro__ if inherited or _is_ours(base) for member in vars(base)}
    for member in sorted(fields | members):
        if member.startswith("_") and member not in _PROTOCOLS:
            continue
        found = inspect.getattr_static(kind, member, None)
        if member in fields or member in _PROTOCOLS:
            yield f"{name} has {member}"
        elif isinstance(found, classmethod | staticmethod):
            yield f"classmethod {signature_line(f'{name}.{member}', getattr(kind, member))}"
        elif inspect.isfunction(found):
            yield signature_line(f"{name}.{member}", found, skip_self=True)
        else:
            yield f"{name} has {member}"
            if isinstance(found, property) and found.fset:
                yield f"{name} can set {member}"


def describe_names(module, names, *, inherited):
    for name in sorted(names):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from describe_class(name, value, inherited=inherited)
        else:
            yield signature_line(name, value) if callable(value) else f"{name} is a constant"


def describe_engine(model):
    """Yield what only a running engine shows: the keys of `stats()`, and the attributes of a strategy's step."""
    attributes = set()

    class Watcher:
        """This is the least that a strategy must be, so it fails if the protocol asks for more."""

        width = 1

        def advance(self, step):
            attributes.update(name for name in dir(step) if name[0] != "_" and not callable(getattr(step, name)))
            return [step.extend(0, 1).finished()]

    with lockstep.Engine.load(model, **QUICK) as engine:
        engine.generate([1], strategy=Watcher())
        yield from (f"StrategyStep has {name}" for name in sorted(attributes))
        yield from (f"stats has {key}" for key in sorted(engine.stats()))


def describe_choices(model):
    """Yield the values that each option names when it refuses another. Some are too slow to try, or need a GPU."""
    for option in ("weights", "draft_weights", "compile", "backend", "cache_dtype", "logprobs_mode"):
        try:
            if option == "logprobs_mode":
                lockstep.SamplingParams(logprobs_mode="?")
            else:
                lockstep.Engine.load(model, **QUICK | {option: "?"}).close()
        except ValueError as error:
            listed = str(error).rpartition("one of")[2].partition(", not")[0]
            yield from (f"{option} accepts {value}" for value in re.findall(r"[\w-]+", listed))


def describe_python(model, *, inherited=False):
    lines = [
        *describe_names(lockstep, [*lockstep.__all__, "__version__"], inherited=inherited),
        *describe_engine(model),
        *describe_choices(model),
    ]
    return list(dict.fromkeys(lines))


def describe_ray(*, inherited=False):
    """Importing the module does not start Ray."""
    from lockstep.apps import ray

    return list(describe_names(ray, ray.__all__, inherited=inherited))


def describe_harness(*, inherited=False):
    from lm_eval.api.registry import get_model

    from lockstep.apps import harness

    lines = list(describe_names(harness, ["LockstepLM"], inherited=inherited))
    return lines + ["LockstepLM is registered as lockstep"] * (get_model("lockstep") is harness.LockstepLM)


def describe_cli(program=run_module):
    """Start the program, and describe the commands that it hands to Typer, wherever they are defined."""
    with patch.object(typer.core.TyperGroup, "main", autospec=True, return_value=0) as main:
        run("--help", program=program)
    return list(describe_command("lockstep", main.call_args.args[0]))


def describe_command(name, command):
    yield f"{name} is a command"
    position = 0
    for parameter in command.params:
        default = "required" if parameter.required else f"= {parameter.default!r}"
        more = "..." if parameter.multiple or parameter.nargs == -1 else ""
        if isinstance(parameter, typer.core.TyperArgument):
            position += 1
            yield f"{name} #{position} {parameter.name.upper()}{more} {default}"
            continue
        # Each spelling has a line of its own, so that a flag can gain spellings. A new one goes after the old ones.
        flag, *others = sorted(parameter.opts, key=lambda spelling: not spelling.startswith("--"))
        yield f"{name} {flag}{'' if parameter.is_flag else f' VALUE{more}'} {default}"
        yield from (f"{name} {other} means {flag}" for other in others)
        yield from (f"{name} {opposite} negates {flag}" for opposite in parameter.secondary_opts)
        if parameter.envvar:
            yield f"{name} {flag} reads ${parameter.envvar}"
    for child, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from describe_command(f"{name} {child}", subcommand)


def breaks(released, current):
    """Return a message for each way in which the `current` lines break the `released` ones."""
    signatures = dict(match.groups() for line in current if (match := _SIGNATURE.fullmatch(line)))
    optional = {f"{line.partition(' = ')[0]} required" for line in current if " = " in line}
    found = []
    for line in released:
        if line in current or line in optional:
            continue
        if (match := _SIGNATURE.fullmatch(line)) and match[1] in signatures:
            found += [f"{match[1]}: {fault}" for fault in _signature_breaks(match[2], signatures[match[1]])]
        else:
            found.append(f"gone or changed: {line}")
    for line in current:
        needed = re.fullmatch(r"(.*?) [-#].* required", line)
        if needed and f"{needed[1]} is a command" in released and line not in released:
            found.append(f"newly required: {line}")
    return found


def _signature_breaks(released, current):
    old, new = _parameters(released), _parameters(current)
    for name, before in old.items():
        if (after := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        if before.position is not None and after.position != before.position:
            yield f"{name} is no longer argument {before.position + 1}"
        if before.by_keyword and not after.by_keyword:
            yield f"{name} is no longer a keyword"
        if before.default is not None and after.default != before.default:
            yield f"the default of {name} was {before.default}, and is {after.default or 'gone'}"
    yield from (f"{name} is new and required" for name in new if name not in old and new[name].default is None)


@dataclasses.dataclass(frozen=True)
class _Parameter:
    position: int | None  # It is None if the argument cannot be given by position.
    by_keyword: bool
    default: str | None  # This is the default's source text, or None if the argument is required.


def _parameters(text):
    """Parse a parameter list. The names of `*args` and `**kwargs` do not matter to callers, so they are dropped."""
    tree = ast.parse(f"def function({text}): pass").body[0].args
    positional = tree.posonlyargs + tree.args
    defaults = [None] * (len(positional) - len(tree.defaults)) + tree.defaults + tree.kw_defaults
    parameters = {
        node.arg: _Parameter(
            index if node in positional else None, node not in tree.posonlyargs, default and ast.unparse(default)
        )
        for index, (node, default) in enumerate(zip(positional + tree.kwonlyargs, defaults, strict=True))
    }
    if tree.vararg:
        parameters["*args"] = _Parameter(len(positional), False, "()")
    if tree.kwarg:
        parameters["**kwargs"] = _Parameter(None, True, "{}")
    return parameters
