"""Tiny models that have each family's tags, and replies as those families write them."""

import json
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tokenizers

from lockstep import Engine
from tests.checkpoints import CHAT_TEMPLATE, EOS_ID, update_json
from tests.engine.support import QUIET, forcing


class Family(NamedTuple):
    sign: str  # It goes into the chat template.
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()  # These are tokens too, but not special ones.
    reply: str = ""  # It has REASONING, no content, and CALLS or as many of them as the family can write.
    calls: int = 2


REASONING = "It is cold."
CALLS = [
    {"name": "get_weather", "arguments": {"city": 'Oslo "N", <b>: {é}', "days": 2, "units": {"metric": True}}},
    {"name": "get_time", "arguments": {}},
]
_ONE, _TWO = (json.dumps(call, ensure_ascii=False) for call in CALLS)
_ARGUMENTS, _CITY = json.dumps(CALLS[0]["arguments"]), CALLS[0]["arguments"]["city"]
_THOUGHT, _TAGS = f"<think>\n{REASONING}\n</think>\n\n", ("<think>", "</think>", "<tool_call>", "</tool_call>")
_TAGGED = f"{_THOUGHT}<tool_call>\n{_ONE}\n</tool_call>\n<tool_call>\n{_TWO}\n</tool_call>"
_MISTRAL = ("[THINK]", "[/THINK]", "[TOOL_CALLS]")

FAMILIES = {
    "qwen3": Family("<tool_call>", added=_TAGS, reply=_TAGGED),
    "tags as text": Family("<tool_call><think>", reply=_TAGGED),
    "qwen3.5": Family(
        "<function=",
        added=_TAGS,
        reply=f"{_THOUGHT}<tool_call>\n<function=get_weather>\n<parameter=city>\n{_CITY}\n</parameter>\n"
        '<parameter=days>\n2\n</parameter>\n<parameter=units>\n{"metric": true}\n</parameter>\n</function>\n'
        "</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    ),
    "llama": Family(
        "<|start_header_id|>", ("<|python_tag|>",), (), _THOUGHT + _ONE.replace("arguments", "parameters"), 1
    ),
    "mistral": Family(
        "[ARGS]",
        (*_MISTRAL, "[ARGS]"),
        reply=f"[THINK]{REASONING}[/THINK][TOOL_CALLS]get_weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]get_time[ARGS]{{}}",
    ),
    "older mistral": Family("[TOOL_CALLS]", _MISTRAL, reply=f"[THINK]{REASONING}[/THINK][TOOL_CALLS] [{_ONE}, {_TWO}]"),
    "granite": Family("<|tool_call|>", ("<|tool_call|>",), reply=f"{_THOUGHT}<|tool_call|>[{_ONE}, {_TWO}]"),
    "lfm2": Family(
        "<|tool_call_start|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
        reply=f"{_THOUGHT}<|tool_call_start|>[get_weather(city='{_CITY}', days=2, units={{'metric': True}}),"
        " get_time()]<|tool_call_end|>",
    ),
    "gemma4": Family(
        "<|tool_call>",
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        reply=f'<|channel>thought\n{REASONING}\n<channel|><|tool_call>call:get_weather{{city:<|"|>{_CITY}<|"|>,days:2,'
        "units:{metric:true}}<tool_call|><|tool_call>call:get_time{}<tool_call|>",
    ),
    "gpt-oss": Family(
        "<|channel|>",
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
        reply=f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant<|channel|>commentary"
        f" to=functions.get_weather <|constrain|>json<|message|>{_ARGUMENTS}<|call|>",
        calls=1,
    ),
}

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "units": {"$ref": "#/$defs/Units"},
    },
    "required": ["city", "days"],
    "$defs": {
        "Units": {"type": "object", "properties": {"metric": {"type": "boolean"}}, "additionalProperties": False}
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time", "description": "The time."}},
]
QUESTION = [{"role": "user", "content": "Is it cold?"}]


def write_family(source: Path, folder: Path, name: str, template: str = CHAT_TEMPLATE, **settings) -> Path:
    """A copy of a tiny checkpoint, whose spare rows become the family's tags."""
    family = FAMILIES[name]
    shutil.copytree(source, folder)
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_special_tokens(list(family.special))
    vocabulary.add_tokens(list(family.added))
    vocabulary.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", chat_template=f"{{# tools {family.sign} #}}{template}", **settings)
    update_json(folder / "config.json", max_position_embeddings=2048)
    return folder


@cache
def family_engine(source: Path, name: str) -> Engine:
    return Engine.load(write_family(source, source.with_name(f"{source.name} as {name}"), name), **QUIET)


def replying(engine, chat, reply, **fields):
    """Settings under which the reply to `chat` is this text or these tokens, and then eos."""
    tokens = engine.tokenizer.encode_continuation(reply) if isinstance(reply, str) else reply
    return forcing(engine.encode(chat), [*tokens, EOS_ID], **fields)


def message_of(engine, chat, reply, **fields):
    """The message of a forced reply, once its stream's deltas are seen to add up to it."""
    chunks = list(engine.stream(chat, replying(engine, chat, reply, **fields)))
    message = chunks[-1].completion.message
    assert join_deltas(chunk.delta for chunk in chunks) == message
    return message


def join_deltas(deltas):
    message = {"role": "assistant", "content": ""}
    for delta in deltas:
        for key, value in delta.items():
            message[key] = message[key] + value if key in message else value
    return message


def functions_of(message):
    return [call["function"] for call in message.get("tool_calls", [])]
