import copy
import json
import shutil

import pytest

from lockstep.engine.drafting.ngrams import Ngrams
from tests.checkpoints import update_json
from tests.engine.pricing import Bill
from tests.engine.support import PROMPT, joined, seeded
from tests.extras import needs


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


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.3, "top_k": 50},
        {"repetition_penalty": 5.0, "presence_penalty": 2.0, "logit_bias": {5: 4.0}, "no_repeat_ngram_size": 2},
        pytest.param({"regex": "[a-z]{300}"}, marks=needs("constrained")),
    ],
    ids=["filters", "penalties", "grammar"],
)
def test_a_model_drafting_for_itself_is_always_right(load, tiny, monkeypatch, fields):
    monkeypatch.setattr(Ngrams, "guess", lambda *_: None)
    engine = load(draft=tiny().folder)
    assert engine.generate(PROMPT, seeded(60, **fields)) == load().generate(PROMPT, seeded(60, **fields))
    assert engine.stats()["accepted"] == engine.stats()["drafted"] > 40


@needs("constrained")
def test_a_draft_may_leave_the_grammar_or_run_past_its_end(load, tiny, monkeypatch):
    Bill(monkeypatch, lambda rows: 1 + rows / 1000, lambda _: 0.1)
    plain, drafting = load(), load(draft=tiny().folder)
    for seed in range(3):  # N-grams go on repeating where the grammar has moved on.
        params = seeded(80, seed=seed, regex="(0{9}1{9}[2-9]{2}){3}")
        assert drafting.generate(PROMPT, params) == plain.generate(PROMPT, params)
    assert drafting.stats()["drafted"] > drafting.stats()["accepted"] > 100


def test_processors_see_only_real_tokens(load):
    seen = []
    engine = load(draft="ngram")
    params = seeded(30, logit_bias={5: 30, 6: 30}, logits_processors=[lambda ids, scores: seen.append(ids) or scores])
    out = engine.generate(PROMPT, params)
    assert engine.stats()["drafted"] > engine.stats()["accepted"] > 0
    assert [ids[0].tolist() for ids in seen] == [PROMPT + out.token_ids[:count] for count in range(30)]


@pytest.mark.parametrize("rows", [272, 400])
def test_a_draft_may_have_fewer_or_more_rows_than_the_model(load, tiny, rows):
    resized = copy.deepcopy(tiny().model)
    resized.resize_token_embeddings(rows, mean_resizing=False)
    resized.lm_head.weight.data[320:] = 1.5 * resized.lm_head.weight[: max(rows - 320, 0)]  # These rows often win.
    plain, drafting = load(), load(draft=resized)
    for params in (seeded(60, temperature=0), seeded(60), seeded(60, top_k=300)):
        out = drafting.generate([*PROMPT, 319], params)
        assert out == plain.generate([*PROMPT, 319], params)
    assert max(out.token_ids) >= 272
    assert drafting.stats()["accepted"] > 10


def test_a_draft_needs_the_same_tokens_but_not_the_same_added_ones(load, tiny, tmp_path):
    folder = shutil.copytree(tiny(vocab_size=400).folder, tmp_path / "draft")
    update_json(folder / "tokenizer_config.json", additional_special_tokens=[f"<{number}>" for number in range(100)])
    load(draft=folder)
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    model["vocab"] = {token: 297 - token_id for token, token_id in model["vocab"].items()}
    update_json(folder / "tokenizer.json", model=model)
    with pytest.raises(ValueError, match="vocabulary has other tokens"):
        load(draft=folder)
