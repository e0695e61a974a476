"""How each family of models writes its reasoning and its tool calls.

A format is told in two directions. `fields` are those of a `response_template`, by which transformers' parser reads a
reply. The rest spell out what a grammar makes the model write, so that those fields can read it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

Field = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """Two calls are written as `before + call + between + call + after`, with NAME and ARGUMENTS filled in."""

    sign: str  # A chat template or a vocabulary that holds this text has this format.
    markers: tuple[str, ...]  # These are the tags. One that is a token of the vocabulary counts only as that token.
    fields: dict[str, Field]
    call: str
    before: str = ""
    between: str | None = ""  # It is None if a reply holds only one call.
    after: str = ""
    other_openers: tuple[str, ...] = ()  # Models also write these in place of the marker that starts their calls.
    arguments: Literal["json", "xml", "gemma", "python"] = "json"
    reasoning: tuple[str, str] = ("<think>", "</think>")
    answer: str = ""  # It comes before the text that is meant for the user.

    def exact_fields(self) -> dict[str, Field]:
        """The fields for what a grammar wrote. A closer that it puts on a new line counts only there.

        A JSON string may hold the closer, but not after a line break.
        """
        calls = self.fields["tool_calls"]
        closer = f"\n{calls.get('close')}"
        return self.fields | {"tool_calls": calls | {"close": closer}} if self.call.endswith(closer) else self.fields


# A run of white space that may lead to a tag is searched again at each token, so it is kept short.
_SPACE = r"\s{0,32}"


def _first(opener: str, closer: str) -> Field:
    """Reasoning comes first. Later in a reply, its tags are only text."""
    return {"open_pattern": rf"\A{_SPACE}{opener}", "close": closer}


def _calls(content: str = "json", **field: Any) -> Field:
    """Unless its opener captures the function's name, the region holds a call with its name, or a list of them."""
    if "(?P<name>" in field.get("open_pattern", ""):
        field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    return {"content": content, **field}


_THINK, _THINK_TAGS = _first("<think>", "</think>"), ("<think>", "</think>")
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'

# Qwen 2.5 and 3, SmolLM3 and Granite 4 write JSON in tags. A model with no known sign is taken to do so too.
TAGGED_JSON = ReplyFormat(
    sign="<tool_call>",
    markers=(*_THINK_TAGS, "<tool_call>", "</tool_call>"),
    fields={"reasoning_content": _THINK, "tool_calls": _calls(open="<tool_call>", close="</tool_call>")},
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    between="\n",
)

XML_KEY = r"[^<>\n]+"
_XML_VALUE = r"(?<=\n)[\[{][^\n]*(?=\n</parameter>)|.*?"  # JSON on a line of its own may hold the closing tag.
QWEN_XML = replace(
    TAGGED_JSON,
    sign="<function=",
    markers=(*TAGGED_JSON.markers, "</parameter>"),
    fields={
        "reasoning_content": _THINK,
        "tool_calls": _calls(
            "xml-inline",
            open_pattern=rf"<tool_call>{_SPACE}<function=(?P<name>[^<>\s]+)>",
            close_pattern=rf"</function>{_SPACE}</tool_call>",
            # Text outside a parameter matches with no key, which makes the call fail and so keeps that text.
            content_args={
                "tag_pattern": rf"<parameter=(?P<key>{XML_KEY})>\n?(?P<value>{_XML_VALUE})\n?</parameter>|\S"
            },
        ),
    },
    call="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    arguments="xml",
)

LLAMA = ReplyFormat(
    sign="<|start_header_id|>",
    markers=(*_THINK_TAGS, "<|python_tag|>"),
    fields={
        "reasoning_content": _THINK,
        "tool_calls": _calls(
            open_pattern=rf'(?:\A|(?<=</think>)){_SPACE}(?:<\|python_tag\|>{_SPACE})?(?=\{{{_SPACE}"(?:name|type)")'
        ),
    },
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between=None,
)

MISTRAL = ReplyFormat(
    sign="[ARGS]",
    markers=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    fields={
        "reasoning_content": _first(r"\[THINK\]", "[/THINK]"),
        "tool_calls": _calls(
            open_pattern=r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
            close_pattern=r"(?=\[TOOL_CALLS\])",
        ),
    },
    call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    reasoning=("[THINK]", "[/THINK]"),
)

MISTRAL_LIST = replace(
    MISTRAL,
    sign="[TOOL_CALLS]",
    fields=MISTRAL.fields | {"tool_calls": _calls(open="[TOOL_CALLS]")},
    before="[TOOL_CALLS][",
    call=_JSON_CALL,
    between=", ",
    after="]",
)

GRANITE_3 = ReplyFormat(
    sign="<|tool_call|>",
    markers=(*_THINK_TAGS, "<|tool_call|>"),
    fields={"reasoning_content": _THINK, "tool_calls": _calls(open=["<|tool_call|>", "<tool_call>"])},
    other_openers=("<tool_call>",),
    before="<|tool_call|>[",
    call=_JSON_CALL,
    between=", ",
    after="]",
)

LFM2 = ReplyFormat(
    sign="<|tool_call_start|>",
    markers=(*_THINK_TAGS, "<|tool_call_start|>", "<|tool_call_end|>"),
    fields={
        "reasoning_content": _THINK,
        "tool_calls": _calls("python-call-list", open="<|tool_call_start|>", close="<|tool_call_end|>"),
    },
    before="<|tool_call_start|>[",
    call="NAME(ARGUMENTS)",
    between=", ",
    after="]<|tool_call_end|>",
    arguments="python",
)

GEMMA_QUOTE = '<|"|>'
GEMMA_4 = ReplyFormat(
    sign="<|tool_call>",
    markers=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    fields={
        "reasoning_content": _first(r"<\|channel>thought\s", "<channel|>"),
        "tool_calls": _calls(
            open_pattern=r"<\|tool_call>call:(?P<name>[^{<\s]+)(?=\{)",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [[GEMMA_QUOTE, GEMMA_QUOTE]]},
        ),
    },
    call="<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    arguments="gemma",
    reasoning=("<|channel>thought\n", "<channel|>"),
)

# A reply of gpt-oss is a run of messages, each with a header that names its channel. The prompt starts the first.
_HEADER = r"(?:<\|start\|>assistant)?"
GPT_OSS = ReplyFormat(
    sign="<|channel|>",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    fields={
        "reasoning_content": {"open_pattern": _HEADER + r"<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
        "answer": {
            "open_pattern": _HEADER + r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>",
            "close": "<|end|>",
        },
        "tool_calls": _calls(
            open_pattern=_HEADER + r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^<\s]+)[^{]{0,64}?<\|message\|>",
            close="<|end|>",
        ),
    },
    call="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    between=None,
    reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer="<|channel|>final<|message|>",
)

# Where one model has the signs of two formats, the right one comes first.
FORMATS = (GPT_OSS, GEMMA_4, QWEN_XML, MISTRAL, MISTRAL_LIST, LFM2, TAGGED_JSON, GRANITE_3, LLAMA)


def detect_format(template: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    """The template decides if it can, since a vocabulary may have been taken over from another model."""
    found = [each for each in FORMATS if each.sign in template] or [each for each in FORMATS if is_token(each.sign)]
    return found[0] if found else TAGGED_JSON
