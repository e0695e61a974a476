"""Each turn of a chat computes only the tokens that are new."""

from lockstep import Engine, SamplingParams

messages, reused = [], []
with Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    for question in ("Name one ocean.", "And another?"):
        messages.append({"role": "user", "content": question})
        out = engine.generate(messages, SamplingParams(max_tokens=12, temperature=0))
        messages.append({"role": "assistant", "content": out.text})
        reused.append(engine.stats()["reused_tokens"] - sum(reused))
        print(f"{out.text!r}: {reused[-1]} of {len(out.prompt_token_ids)} prompt tokens reused")
