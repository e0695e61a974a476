"""Decode by contrasting the last layer with earlier ones."""

from lockstep import Engine, SamplingParams

PROMPT = "On what date was the Declaration of Independence signed? It"

outs = {}
with Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    for layers in (None, "low", "high"):
        params = SamplingParams(max_tokens=12, temperature=0, repetition_penalty=1.2, dola_layers=layers)
        outs[layers] = engine.generate(PROMPT, params)
        print(f"dola_layers={layers}: {outs[layers].text!r}")
