import json
import math
import re
import shutil
from pathlib import Path

import pytest

from lockstep import InvalidValueError, SamplingParams
from tests.engine.support import joined
from tests.extras import needs
from tests.models.conftest import write_sentencepiece

pytestmark = needs("constrained")

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(params=["byte level", "sentencepiece"])
def folder(request, tiny, tmp_path):
    if request.param == "byte level":
        return tiny().folder
    folder = shutil.copytree(tiny(tokenizer=False, bos_token_id=1, eos_token_id=2).folder, tmp_path / "model")
    write_sentencepiece(folder)
    return folder


@pytest.mark.parametrize("regex", [r"[0-9]{3}-[a-c]{1,4}", r" (green|cold) tea", r"[é鬱🦉]{2}", r"<s>a</s>", r" ?a"])
def test_output_matches_a_regex(load, folder, regex):
    for out in load(folder).generate_batch(["It is"], SamplingParams(regex=regex, seed=0), n=6):
        assert (out.finish_reason, out.error) == ("stop", None)
        assert re.fullmatch(regex, out.text)


def test_output_follows_a_schema(load, folder):
    for out in load(folder).generate_batch(["It is"], SamplingParams(json_schema=SCHEMA, seed=0, max_tokens=100), n=6):
        value = json.loads(out.text)
        assert list(value) == ["name", "age"]
        assert len(value["name"]) <= 4 and value["age"] in range(100)


def test_only_what_the_grammar_forbids_is_masked(engine):
    out = engine.generate("It is", SamplingParams(regex="[a-z]+", max_tokens=2, seed=0, return_scores=True))
    letters = [token for token in range(298) if re.fullmatch(b"[a-z]+", engine.token_bytes(token))]
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in out.scores] == [letters, [*letters, 299]]


def test_with_other_methods(load, tiny):
    regex = "(ab|cd){6}"
    params = SamplingParams(regex=regex, seed=3, ignore_eos=True)
    engine = load()
    plain = engine.generate("It is", params)
    assert joined(load(draft="ngram").stream("It is", params)) == plain
    assert engine.score("It is", plain.token_ids).logprobs == plain.logprobs
    beams = engine.beam_search("It is", params)
    assert len({out.text for out in beams}) == 4
    dola = engine.generate("It is", SamplingParams(regex=regex, dola_layers="low", repetition_penalty=1.2))
    assert all(re.fullmatch(regex, out.text) for out in (plain, dola, *beams))


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "("},
        {"json_schema": {"type": "colour"}},
        {"json_schema": {"$ref": "#/missing"}},
        {"grammar": "root ::= ("},
        {"grammar": "start: nothing"},
    ],
    ids=str,
)
def test_an_invalid_grammar_is_refused_before_any_compute(engine, fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} is not valid[^\n]*$"):
        engine.generate("It is", SamplingParams(**fields))
    assert engine.stats()["prefill_tokens"] == 0


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"regex": "yes|no", "min_tokens": 6}, {"yes", "no"}),
        ({"regex": "a{1,5}", "min_tokens": 4}, {"aaaa", "aaaaa"}),
        ({"regex": "(xy){4}", "no_repeat_ngram_size": 2}, {"xyxyxyxy"}),
        ({"regex": "x+", "no_repeat_ngram_size": 2, "min_tokens": 6}, {"xx"}),
        ({"choice": ["a.b", 'x"|\n', "<s>"]}, {"a.b", 'x"|\n', "<s>"}),
        ({"grammar": 'start: "a" ("b" | "c")'}, {"ab", "ac"}),
        ({"grammar": 'root ::= "a" [bc]'}, {"ab", "ac"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),  # A set's order differs by process.
)
def test_the_output_ends_with_its_grammar_whatever_else_is_asked(engine, fields, texts):
    outs = engine.generate_batch(["It is"], SamplingParams(seed=0, **fields), n=8)
    assert {(out.finish_reason, out.error) for out in outs} == {("stop", None)}
    assert {out.text for out in outs} <= texts
    assert {out.text for out in engine.beam_search("It is", SamplingParams(**fields), beams=1)} <= texts


def test_a_bias_that_bans_the_grammar_is_blamed(engine):
    with pytest.raises(InvalidValueError, match="bans every token") as caught:
        engine.generate("It is", SamplingParams(regex="x", logit_bias={engine.tokenizer.token_id("x"): -math.inf}))
    assert caught.value.param == "logit_bias"


def test_a_pydantic_class_is_a_schema_with_a_warning_for_what_is_not_enforced(engine):
    pydantic = pytest.importorskip("pydantic")

    class Listing(pydantic.BaseModel):
        sizes: set[int]
        file: Path

    bias = {engine.tokenizer.token_id(letter): 6.0 for letter in '"]'}
    with pytest.warns(UserWarning, match="json_schema is not enforced") as warned:
        out = engine.generate("It is", SamplingParams(json_schema=Listing, seed=0, logit_bias=bias))
    Listing.model_validate_json(out.text)
    assert all(word in str([each.message for each in warned]) for word in ("uniqueItems", "path"))
