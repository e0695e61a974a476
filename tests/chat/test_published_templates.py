"""The chat templates of real models, which TRL ships, against transformers' rendering of them."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy
import pytest

from lockstep import Chat
from lockstep.text.chat import formats
from lockstep.text.chat.reading import Reading
from lockstep.text.chat.reply import Reply
from lockstep.text.chat.template import ChatTemplate
from lockstep.text.detokenizer import Part
from tests.chat.support import CALLS, QUESTION, REASONING, TOOLS, functions_of
from tests.extras import needs

if not (trl := find_spec("trl")):
    pytest.skip("needs TRL", allow_module_level=True)
pytestmark = [needs("chat"), pytest.mark.filterwarnings("ignore:this model's chat template has no place")]

FOLDER = Path(trl.origin).parent / "chat_templates"
FORMATS = {
    "qwen2_5": formats.TAGGED_JSON,
    "qwen3": formats.TAGGED_JSON,
    "qwen3_5_think": formats.QWEN_XML,
    "qwen3_coder": formats.QWEN_XML,
    "llama3_1": formats.LLAMA,
    "mistral_medium_3_5": formats.MISTRAL,
    "gemma4": formats.GEMMA_4,
    "gptoss": formats.GPT_OSS,
    "lfm2_2_5": formats.LFM2,
}
NAMES = [*FORMATS, "gemma3", "mistral_v2", "olmo3_instruct", "phi4_mini", "smollm2"]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CALL = {"id": "123456789", "type": "function", "function": CALLS[0]}
CALLER = {"role": "assistant", "content": "", "reasoning_content": REASONING, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "get_weather", "content": "cold"}


@dataclass
class Turn:
    role: str
    content: str
    name: str | None = None


def get_hour(zone: str, twelve: bool = False) -> int:
    """The hour now.

    Args:
        zone: A time zone.
        twelve: Whether to count to twelve.
    """


CHATS = {
    "plain": {"messages": [{"role": "system", "content": "Be <brief>."}, *QUESTION]},
    "objects": {"messages": [Turn("user", "Hi"), Turn("assistant", "Hello"), Turn("user", "é?")]},
    "function": {"messages": QUESTION, "tools": [get_hour]},
    "call": {"messages": [*QUESTION, CALLER, RESULT], "tools": TOOLS},
    "null content": {"messages": [*QUESTION, CALLER | {"content": None}, RESULT], "tools": TOOLS},
    "data": {"messages": [*QUESTION, CALLER, RESULT | {"content": {"hour": 6}}], "tools": TOOLS},
    "no result": {"messages": [*QUESTION, CALLER, RESULT | {"content": None}], "tools": TOOLS},
    "odd data": {
        "messages": [*QUESTION, CALLER, RESULT | {"content": [{"type": "text", "size": numpy.int64(6), "at": Path()}]}],
        "tools": TOOLS,
    },
    "thinking off": {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": False}},
    "thinking on": {
        "messages": QUESTION,
        "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"},
    },
    "continued": {"messages": [*QUESTION, {"role": "assistant", "content": "A ripe "}], "continue_final_message": True},
    "continued parts": {
        "messages": [*QUESTION, {"role": "assistant", "content": [{"type": "text", "text": "A "}, {"type": "other"}]}],
        "continue_final_message": True,
    },
    "continued thought": {
        "messages": [*QUESTION, {"role": "assistant", "content": "", "reasoning": "It may"}],
        "continue_final_message": "reasoning_content",
    },
    "finished": {"messages": [*QUESTION, {"role": "assistant", "content": "Yes."}], "add_generation_prompt": False},
}


def source(name):
    if not (file := FOLDER / f"{name}.jinja").exists():
        pytest.skip("this TRL lacks the template")
    return file.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def in_transformers(tiny):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny().folder)

    def render(name, messages, chat_template_kwargs=(), **options):
        options = {"add_generation_prompt": "continue_final_message" not in options} | options | TOKENS
        return tokenizer.apply_chat_template(
            messages, chat_template=source(name), tokenize=False, **options, **dict(chat_template_kwargs)
        )

    return render


@pytest.mark.parametrize("name", NAMES)
def test_what_transformers_takes_gives_its_prompt(name, in_transformers):
    template, taken = ChatTemplate(source(name), TOKENS), 0
    for label, chat in CHATS.items():
        try:
            expected = in_transformers(name, **chat)
        except Exception:
            continue
        assert template.render(Chat(**chat)) == expected, label
        taken += 1
    assert taken >= 7


@pytest.mark.parametrize("name", NAMES)
def test_parts_and_developers_reach_every_template(name):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    messages = [{"role": "developer", "content": parts("One", "Two")}, {"role": "user", "content": parts("Six", "Ten")}]
    prompt = ChatTemplate(source(name), TOKENS).render(Chat(messages))
    assert all(word in prompt for word in ("One", "Two", "Six", "Ten")) and "'type'" not in prompt
    assert "developer" not in prompt or "developer" in source(name)


def test_a_template_that_reads_parts_gets_them(in_transformers):
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Six ", " ten")]}]
    prompt = ChatTemplate(source("gemma3"), TOKENS).render(Chat(messages))
    assert prompt == in_transformers("gemma3", messages) and "Sixten" in prompt


def test_data_reaches_a_template_that_takes_only_text():
    assert json.dumps({"hour": 6}) in ChatTemplate(source("smollm2"), TOKENS).render(Chat(**CHATS["data"]))


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_the_template_writes_is_parsed_back(name, in_transformers):
    form = formats.detect_format(source(name), lambda _: False)
    assert form is FORMATS[name]
    prompt = in_transformers(name, QUESTION, tools=TOOLS)
    whole = in_transformers(name, [*QUESTION, CALLER], tools=TOOLS, add_generation_prompt=False)
    prompt = prompt.removesuffix("<think>\n")
    text = whole.removeprefix(prompt)
    for end in ("<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|tool_response>"):
        text = text.partition(end)[0]
    reading = Reading(form.fields, {}, [tool["function"] for tool in TOOLS], "")
    message = Reply(reading, [], 0, [*([Part(letter)] for letter in text), None]).message()
    assert (message["content"], functions_of(message)) == ("", CALLS[:1])
    assert message.get("reasoning_content") == (REASONING if REASONING in text else None)


def test_any_parsed_message_can_go_back_to_gpt_oss():
    messages = [*QUESTION, CALLER | {"content": "Let me look."}, RESULT]
    assert "Let me look." in ChatTemplate(source("gptoss"), TOKENS).render(Chat(messages, TOOLS))
