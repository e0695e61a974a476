import json
from pathlib import Path

import pytest

from lockstep import BeamSearch, SamplingStrategy
from tests.checkpoints import GLM_TOKENS, write_tiny_glm
from tests.engine.support import assert_near, forcing, greedy, random_ids, seeded

FIXTURE = json.loads((Path(__file__).parents[1] / "fixtures/glm.json").read_text())
ANSWER = FIXTURE["answer"]
MASK, END = GLM_TOKENS["[MASK]"], GLM_TOKENS["<|endofpiece|>"]

each_case = pytest.mark.parametrize("case", FIXTURE["cases"], ids=lambda case: case["name"])


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("glm") for name in FIXTURE["models"]}
    for name, options in FIXTURE["models"].items():
        write_tiny_glm(folders[name], **options)
    return folders


def mode_of(case):
    return {name: case[name] for name in ("task_mask", "unidirectional")}


@each_case
@pytest.mark.parametrize("options", [{}, {"prefill_chunk": 2, "draft": "ngram"}, {"backend": "reference"}], ids=str)
def test_fill_and_choose_as_the_authors_model(load, glm, case, options):
    engine = load(glm[case["model"]], **options)
    out = engine.fill(case["context"], greedy(len(case["greedy_ids"])), **mode_of(case))
    assert out.token_ids == case["greedy_ids"]
    assert_near(out.logprobs, case["greedy_logprobs"])
    answer, generated = engine.choose(case["context"], [ANSWER, out.token_ids], **mode_of(case))
    assert_near(answer.logprobs, case["answer_logprobs"])
    assert_near(generated.logprobs, out.logprobs, 1e-4 if "backend" in options else 0)


@pytest.mark.parametrize(
    "case", [case for case in FIXTURE["cases"] if MASK not in case["context"]], ids=lambda case: case["name"]
)
def test_perplexity_takes_the_overlap_as_context(load, glm, case):
    context = case["context"]
    ids = random_ids(len(ANSWER)) + context + ANSWER
    mask = [False] * (len(ids) - len(ANSWER)) + [True] * len(ANSWER)
    result = load(glm[case["model"]]).perplexity(ids, len(context) + len(ANSWER), len(ANSWER), mask, **mode_of(case))
    assert result.tokens == len(ANSWER)
    assert result.nll == pytest.approx(-sum(case["answer_logprobs"]) / len(ANSWER), abs=1e-4)


@pytest.mark.parametrize("name", FIXTURE["models"])
@pytest.mark.parametrize("stride", [None, 126])
def test_perplexity_at_the_full_capacity(load, glm, name, stride):
    assert load(glm[name]).perplexity(random_ids(300), stride=stride, task_mask=True).tokens == 299


def test_the_answer_ends_at_eop_which_is_also_the_empty_choice(load, glm):
    engine = load(glm["2d"])
    framed = engine.fill("The [MASK] is", greedy(0)).prompt_token_ids
    out = engine.fill("The [MASK] is", forcing(framed, [64, END, 65]))
    assert (out.text, out.token_ids, out.finish_reason) == ("a", [64, END], "stop")
    assert engine.choose("The [MASK] is", [""]) == engine.choose("The [MASK] is", [[END]])


def test_text_is_closed_only_if_it_holds_its_blank(load, glm):
    engine = load(glm["2d"])
    inside, appended = (engine.decode(engine.fill(text, greedy(0)).prompt_token_ids) for text in ("a[MASK]b", "a"))
    assert (inside, appended) == ("[CLS]a[MASK]b<|endoftext|><|startofpiece|>", "[CLS]a[MASK]<|startofpiece|>")


def test_strategies_fill_too(load, glm):
    engine, context = load(glm["2d"]), [1, 2, MASK, 3]
    assert engine.fill(context, seeded(), SamplingStrategy()).logprobs == engine.fill(context, seeded()).logprobs
    best = engine.fill(context, greedy(), BeamSearch(3))
    assert engine.score(context, best.token_ids).logprobs == best.logprobs


def test_a_bidirectional_context_is_reused_only_whole(load, glm):
    engine, context = load(glm["2d"]), [MASK, *random_ids(20)]
    engine.fill(context, seeded())
    for other in ([*context[:-1], 1], [*context, 1]):
        assert engine.fill(other, seeded()) == load(glm["2d"]).fill(other, seeded())
    assert engine.stats()["reused_tokens"] == 0
    assert engine.fill(context, seeded()) == load(glm["2d"]).fill(context, seeded())
    assert engine.stats()["reused_tokens"] == len(context)


def test_modes_that_do_not_go_together(load, glm, engine):
    for context, mode, cause in [
        ([1, MASK], {"task_mask": True}, "task_mask"),
        ([1, MASK], {"unidirectional": True}, "unidirectional"),
        ([1], {"unidirectional": True}, "needs task_mask"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load(glm["2d"]).fill(context, **mode)
    with pytest.raises(TypeError, match="task_mask"):
        load(glm["2d"]).fill([1], task_mask="no")
    with pytest.raises(ValueError, match="GLM"):
        engine.fill("a")
