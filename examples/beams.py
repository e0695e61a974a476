"""The likeliest ways to end a sentence."""

from lockstep import Engine, SamplingParams

with Engine.load("openai-community/gpt2") as engine:
    params = SamplingParams(max_tokens=10, min_tokens=2, no_repeat_ngram_size=2, stop_token_ids=engine.encode("."))
    beams = engine.beam_search("The best time to see the sea is", params, beams=4)

for beam in beams:
    print(f"{beam.score:.3f} {beam.text!r}")
