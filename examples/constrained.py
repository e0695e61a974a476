"""Output that follows a JSON schema or a regex. It needs the `constrained` extra."""

import json

from lockstep import Engine, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}

with Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    question = [{"role": "user", "content": "Describe the capital of Portugal in JSON."}]
    record = json.loads(engine.generate(question, SamplingParams(temperature=0, json_schema=SCHEMA)).text)
    year = engine.generate("People first landed on the Moon in", SamplingParams(temperature=0, regex=r" [0-9]{4}")).text

print(record, int(year))
