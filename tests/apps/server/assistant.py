"""A tiny model that acts as an assistant, because its tokens are forced. All the rest of the server is real."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

from tests.checkpoints import EOS_ID

TEMPLATE = """\
{% if tools %}Call these as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>: {{ tools | tojson }}
{% endif %}
{% for message in messages %}
{{ message.role }}: {% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

THOUGHT = "The tool knows."
QUESTION = "What is the temperature in Paris right now?"
FUNCTION = {
    "name": "get_temperature",
    "description": "The current temperature in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
TOOL, FLAT_TOOL = {"type": "function", "function": FUNCTION}, {"type": "function", **FUNCTION}


def call(city, name="get_temperature"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def helpful(prompt):
    """It thinks unless the template has stopped that, and calls the tool unless it can repeat a result."""
    results = re.findall("tool: (.*?)</s>", prompt)
    answer = f"It is {results[-1]}." if results else call("Paris")
    return answer if prompt.endswith("</think>") else f"<think>{THOUGHT}</think>{answer}"


@contextmanager
def serve_assistant(serve, tiny, folder, template=TEMPLATE, **settings):
    """`served.script` turns a prompt into its reply, or is the reply. `served.prompts` has the prompts so far."""
    shutil.copytree(tiny(max_position_embeddings=2048).folder, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    with serve(folder, **settings) as served:
        engine, stream = served.engine, served.engine.astream_samples
        served.script, served.prompts, served.chats = helpful, [], []

        def stream_script(chat, params, n):
            ids = engine.prompt_token_ids(chat, params)
            served.chats.append(chat)
            served.prompts.append(prompt := engine.decode(ids))
            reply = served.script(prompt) if callable(served.script) else served.script
            tokens = engine.tokenizer.encode_continuation(reply)

            def force(input_ids, scores):  # A token that a grammar forbids stays forbidden.
                scores[:, [*tokens[input_ids.shape[1] - len(ids) :], EOS_ID][0]] += 1e4
                return scores

            return stream(chat, replace(params, logits_processors=[force]), n)

        engine.astream_samples = stream_script
        yield served
