import copy
import json
import shutil

import pytest

from tests.checkpoints import update_json
from tests.engine.support import PROMPT, joined, seeded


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
