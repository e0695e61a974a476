import pytest

from tests.engine.support import PROMPT, greedy, joined, seeded


def test_a_stop_or_the_limit_inside_an_accepted_draft(load, tiny):
    plain, drafting = load(), load(draft=tiny().folder)
    whole = plain.generate(PROMPT, seeded(16)).token_ids
    for count in range(1, 16):
        for params in (
            seeded(count),
            seeded(16, stop_token_ids=[whole[count]]),
            seeded(16, min_tokens=count, stop="e"),
        ):
            assert joined(drafting.stream(PROMPT, params)) == plain.generate(PROMPT, params)


def test_a_model_drafting_for_itself_is_always_right(load, tiny):
    engine = load(draft=tiny().folder)
    engine.generate(PROMPT, seeded(60, temperature=1.3, top_k=50))
    assert engine.stats()["accepted"] == engine.stats()["drafted"] > 40


def test_drafts_shrink_when_they_fail(load, tiny):
    engine = load(draft=tiny(seed=1).folder)
    engine.generate(PROMPT, greedy(60))
    assert 50 < engine.stats()["drafted"] < 66


def test_processors_see_only_real_tokens(load):
    seen = []
    engine = load(draft="ngram")
    params = seeded(30, logit_bias={5: 30, 6: 30}, logits_processors=[lambda ids, scores: seen.append(ids) or scores])
    out = engine.generate(PROMPT, params)
    assert engine.stats()["drafted"] > engine.stats()["accepted"] > 0
    assert [ids[0].tolist() for ids in seen] == [PROMPT + out.token_ids[:count] for count in range(30)]


def test_a_draft_needs_the_same_vocabulary(load, tiny):
    with pytest.raises(ValueError, match="vocabulary"):
        load(draft=tiny(vocab_size=352).folder)
