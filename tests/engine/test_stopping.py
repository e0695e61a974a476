import random
import shutil

import pytest

from lockstep.engine.tokens import stopping
from tests.checkpoints import EOS_ID
from tests.engine.support import PROMPT, forcing, greedy, joined
from tests.models.conftest import write_sentencepiece

A, B, C = 64, 65, 66  # The tiny tokenizer's ids of these letters.


def test_stop_strings_against_a_search_of_the_text(engine):
    rng, pieces = random.Random(0), engine.encode("a the tea green")[1:]
    for _ in range(60):
        tokens = rng.choices(pieces, k=6)
        whole = engine.decode(rng.choices(pieces, k=6))
        stops = [whole[start : start + rng.randint(1, 9)] for start in rng.choices(range(len(whole)), k=2)]
        out = joined(engine.stream(PROMPT, forcing(PROMPT, tokens, stop=stops)))
        expected = engine.decode(tokens), tokens, "length"
        for count in range(6, 0, -1):
            text = engine.decode(tokens[:count])
            if starts := [text.index(stop) for stop in stops if stop in text]:
                expected = text[: min(starts)], tokens[:count], "stop"
        assert (out.text, out.token_ids, out.finish_reason) == expected


@pytest.mark.parametrize(
    ("tokens", "fields", "text", "count"),
    [
        ([A, B, C], {"stop_token_ids": [B]}, "a", 2),
        ([A, A, A, B, C], {"stop_sequences": [[A, A, B]]}, "a", 4),
        ([C, A, B, C], {"stop_sequences": [[B], [A, B]]}, "c", 3),
        ([A, EOS_ID, C], {"stop_sequences": [[A, B]]}, "a", 2),
        ([C, A, C, C], {"stop_sequences": [[A, B]], "stop": "ac"}, "c", 3),
        ([A, B, C, B, C], {"stop": "b", "min_tokens": 2}, "abc", 4),
        ([A, B, C, B, C], {"stop_sequences": [[B]], "min_tokens": 2}, "abc", 4),
        ([A, B, C, B, C], {"stopping_criteria": [lambda ids, scores: True], "min_tokens": 3}, "abc", 3),
    ],
)
def test_stops(engine, tokens, fields, text, count):
    out = joined(engine.stream(PROMPT, forcing(PROMPT, tokens, **fields)))
    assert (out.text, out.token_ids, out.finish_reason) == (text, tokens[:count], "stop")
    assert len(out.logprobs) == count


def test_held_text_is_released_as_soon_as_it_cannot_be_a_stop(engine):
    for fields in ({"stop": "abc"}, {"stop_sequences": [[A, B, C]]}):
        chunks = engine.stream(PROMPT, forcing(PROMPT, [C, A, B, B, A, B], **fields))
        assert [chunk.text for chunk in chunks] == ["c", "", "", "abb", "", "ab"]


def test_a_stop_does_not_begin_in_the_prompt(engine):
    out = engine.generate([A], forcing([A], [B, C], stop="ab", stop_sequences=[[A, B]]))
    assert (out.text, out.finish_reason) == ("bc", "length")


def test_rows_that_stop_at_different_steps(engine):
    whole = engine.generate(PROMPT, greedy())
    early, late = engine.generate_batch([PROMPT] * 2, [greedy(stop_token_ids=[whole.token_ids[2]]), greedy()])
    assert (early.token_ids, early.logprobs) == (whole.token_ids[:3], whole.logprobs[:3])
    assert (early.text, late.text) == (engine.decode(whole.token_ids[:2]), whole.text)


def test_characters_of_several_tokens(engine):
    tokens = engine.encode("a 🦉 鬱")[1:]
    chunks = [chunk.text for chunk in engine.stream(PROMPT, forcing(PROMPT, tokens))]
    assert chunks == ["a", " ", "", "", "", "🦉", " ", "", "", "鬱"]
    assert joined(engine.stream(PROMPT, forcing(PROMPT, tokens[:-1]))).text == "a 🦉 \ufffd"
    assert [chunk.text for chunk in engine.stream(PROMPT, forcing(PROMPT, [tokens[2], A, B]))] == ["", "\ufffda", "b"]
    assert engine.generate(PROMPT, forcing(PROMPT, tokens, stop="🦉")).text == "a "


def test_sentencepiece_spaces(load, tiny, tmp_path):
    folder = shutil.copytree(tiny(tokenizer=False, bos_token_id=1, eos_token_id=2).folder, tmp_path / "model")
    write_sentencepiece(folder)
    engine = load(folder)
    prompt = engine.encode("green")
    for text in (" tea", "   if"):
        tokens = engine.encode("green" + text)[len(prompt) :]
        assert joined(engine.stream("green", forcing(prompt, tokens))).text == text
        assert engine.score("green", text) == engine.score(prompt, tokens) == engine.score(prompt, text)
    assert engine.score("", "green") == engine.score(prompt[:1], prompt[1:])


@pytest.mark.parametrize(
    ("fields", "text", "count"),
    [
        ({"stop": "<s>"}, "a", 2),
        ({"stop": "<s>b"}, "a", 3),
        ({"stop": "a<s>"}, "", 2),
        ({"stop": "<s>x"}, "abc", 4),
        ({"stop": ["ab", "<"]}, "", 3),  # A special token that no stop string spells is passed over.
        ({"skip_special_tokens": False}, "a<s>bc", 4),
        ({"skip_special_tokens": False, "stop": "s>b"}, "a<", 3),
    ],
    ids=str,
)
def test_special_tokens_in_stops_and_in_the_text(engine, fields, text, count):
    tokens = engine.tokenizer.encode_continuation("a<s>bc")
    out = joined(engine.stream(PROMPT, forcing(PROMPT, tokens, **fields)))
    assert (out.text, out.token_ids) == (text, tokens[:count])


def test_a_run_of_special_tokens_within_a_stop_is_not_searched_again(engine, monkeypatch):
    searches, search = [], stopping._partial_match
    monkeypatch.setattr(stopping, "_partial_match", lambda *arguments: searches.append(1) or search(*arguments))
    tokens = engine.tokenizer.encode_continuation("xa" + "<s>" * 20 + "bc")
    assert engine.generate(PROMPT, forcing(PROMPT, tokens, stop="ab")).text == "x" and len(searches) == 2
