"""A stage's worker, run in this process without Ray."""

import json

import pytest

from lockstep import Chat, Engine, SamplingParams
from tests.apps.commands import QUICK
from tests.chat.support import write_family
from tests.checkpoints import CHAT_TEMPLATE
from tests.extras import require

require("ray")

import pyarrow as pa

from lockstep.apps.batch.tasks import Generate
from lockstep.apps.ray.tables import TableWorker


@pytest.mark.parametrize("stored", [json.dumps, list])
def test_a_rows_tools_reach_the_template_as_they_were_given(tiny, tmp_path, stored):
    template = "{% for tool in tools %}{{ tool.function.parameters.properties | join }}{% endfor %}" + CHAT_TEMPLATE
    folder = write_family(tiny().folder, tmp_path / "model", "qwen3", template)
    messages = [{"role": "user", "content": "Hi"}]
    schemas = [{"type": "object", "properties": {name: {"type": "string"}}} for name in ("city", "hour")]
    offers = [[{"type": "function", "function": {"name": "f", "parameters": schema}}] for schema in schemas]
    worker = TableWorker(Generate(params=SamplingParams(max_tokens=1)), {"model": folder, **QUICK}, None)
    results = worker(pa.Table.from_pylist([{"messages": messages, "tools": stored(tools)} for tools in offers]))
    with Engine.load(folder, **QUICK) as engine:
        expected = [engine.encode(Chat(messages, tools)) for tools in offers]
    assert results["prompt_token_ids"].to_pylist() == expected and expected[0] != expected[1]
