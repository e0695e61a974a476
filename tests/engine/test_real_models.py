import math

import pytest
import transformers

from tests.engine.support import (
    GPT2,
    SMOL,
    SMOL_360,
    assert_greedy,
    assert_near,
    greedy,
    in_transformers,
    joined,
    logprobs_of,
    seeded,
)

pytestmark = pytest.mark.hub

TEXT = "The tide came in slowly over the flats, and the boats that had lain in the mud all day began to lift and turn."
DAYS = "Monday, Tuesday, Wednesday,"


@pytest.mark.parametrize("name", [GPT2, SMOL, SMOL_360])
def test_as_transformers_in_float32(load, name):
    engine, model = load(name), in_transformers(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    out = engine.generate("The sea is", greedy(12))
    assert out.prompt_token_ids == tokenizer("The sea is").input_ids
    assert out.text == tokenizer.decode(out.token_ids, skip_special_tokens=True)
    assert_greedy(model, out, 1e-3)

    choices = [" cold and grey", " blue"]
    for choice, score in zip(choices, engine.choose("The sea is", choices), strict=True):
        assert score == engine.score("The sea is", choice)
        assert score.token_ids == tokenizer(choice).input_ids
        assert_near(score.logprobs, logprobs_of(model, out.prompt_token_ids, score.token_ids), 1e-3)

    ids = tokenizer(TEXT).input_ids
    logprobs = logprobs_of(model, ids[:1], ids[1:20]) + logprobs_of(model, ids[10:20], ids[20:])
    result = engine.perplexity(TEXT, window=20)
    assert result.tokens == len(ids) - 1
    assert result.nll == pytest.approx(-sum(logprobs) / len(logprobs), abs=1e-3)
    assert result.perplexity == pytest.approx(math.exp(result.nll))


def test_prompts_of_1_and_10_tokens(gpt2):
    prompts = [gpt2.encode(TEXT)[:length] for length in (1, 10)]
    outs = gpt2.generate_batch(prompts, seeded(3))
    gpt2.reset_prefix_cache()
    assert outs == [gpt2.generate(prompt, seeded(3)) for prompt in prompts]
    scores = gpt2.score_batch([(out.prompt_token_ids, out.token_ids) for out in outs])
    assert [score.logprobs for score in scores] == [out.logprobs for out in outs]
    assert all(math.isfinite(score.total) for score in scores)


def test_no_token_is_taken_for_padding(gpt2, gpt2_model):
    outs = gpt2.generate_batch(["!Stop! he said", "The end.<|endoftext|>Once upon a"], greedy(4))
    assert outs[0].prompt_token_ids[0] == 0 and 50256 in outs[1].prompt_token_ids
    for out in outs:
        assert_greedy(gpt2_model, out, 1e-3)


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "reason"),
    [
        ("hurs", 8, " T", "stop"),
        (", Friday, Sat", 8, " Thursday", "stop"),
        (", Friday, Sun", 5, " Thursday, Friday, Saturday", "length"),
        (", Friday, Sat", 3, " Thursday, Friday", "length"),
    ],
)
def test_stop_strings_inside_tokens(gpt2, stop, max_tokens, text, reason):
    out = joined(gpt2.stream(DAYS, greedy(max_tokens, stop=stop)))
    assert (out.text, out.finish_reason) == (text, reason)


def test_the_token_boundary_rule(gpt2):
    for context, continuation, scored in [
        ("my comp", "uter", " computer"),
        ("It is ", "cold", " cold"),
        ("", "It is", "It is"),
    ]:
        assert gpt2.decode(gpt2.score(context, continuation).token_ids) == scored
    assert gpt2.score("", "It is") == gpt2.score([50256], gpt2.encode("It is"))


def test_a_chat_prompt(smol):
    messages = [{"role": "user", "content": "Say yes."}]
    expected = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert smol.generate(messages, greedy(0)).prompt_token_ids == smol.encode(messages) == expected["input_ids"]
