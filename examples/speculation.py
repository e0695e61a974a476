"""Drafts make copying quicker and change nothing in the output, even when sampling."""

from lockstep import Engine, SamplingParams

LINE = "The tide came in slowly over the flats, and the boats began to lift and turn.\n"
params = SamplingParams(max_tokens=16, temperature=0.5, seed=1)

outs = []
for draft in (None, "ngram"):
    with Engine.load("openai-community/gpt2", draft=draft) as engine:
        outs.append(engine.generate(LINE * 3, params))
        stats = engine.stats()
    print(f"draft={draft}: {outs[-1].text!r}, {stats['accepted']} of {stats['drafted']} drafted tokens accepted")
print("The same bits:", outs[0] == outs[1])
