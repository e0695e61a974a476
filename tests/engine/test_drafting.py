"""How much is drafted. Passes are priced and never timed."""

import random
from types import SimpleNamespace

import pytest

from bench.gpu_check.drafts import KnownCosts
from lockstep import save_quantized
from lockstep.engine.drafting.costs import PassCosts
from lockstep.engine.drafting.ngrams import Ngrams
from lockstep.engine.drafting.odds import UNSEEN, Odds, model_kind
from lockstep.engine.drafting.policy import Draft
from lockstep.engine.runner.passes import Pass
from lockstep.kernels.ops.sample import Sampling
from tests.engine.pricing import Bill
from tests.engine.support import PROMPT, forcing, greedy, random_ids, seeded, watch_passes


def tiled(rows):
    """A tile of four rows takes no longer than reading the weights. Beyond that, every row counts."""
    return max(1, rows / 4)


def smaller(times):
    return lambda rows: tiled(rows) / times


@pytest.fixture
def long(tiny):
    return tiny(max_position_embeddings=1024)


@pytest.fixture
def bill(monkeypatch):
    return Bill(monkeypatch, tiled, smaller(20))


def speedup(bill, engine, plain, prompts, params):
    """The price of the passes of `plain` over that of `engine`'s, which must give the same completions."""
    passes, bill.seconds = watch_passes(plain), 0
    assert engine.generate_batch(prompts, params) == plain.generate_batch(prompts, params)
    return sum(tiled(size.tokens) for size in passes) / bill.seconds


def test_costs_are_learned_through_noise_and_interruptions():
    costs, rng = PassCosts(), random.Random(0)
    for rows in rng.choices([1, 2, 4, 5, 9, 11, 16, 40], k=2000):
        costs.note(rows, tiled(rows) * rng.uniform(0.95, 1.05) * (10 if rng.random() < 0.03 else 1))
    for rows in (2, 4, 5, 10, 16, 40):
        assert costs[rows] / costs[1] == pytest.approx(tiled(rows), rel=0.08)


def test_a_size_whose_first_pass_was_interrupted_still_looks_worth_trying():
    costs = PassCosts()
    for rows, seconds in [(40, 10), (1, 1), (1, 1), (1, 1), (2, 50)]:
        costs.note(rows, seconds)
    assert costs[1] == pytest.approx(1) and costs[2] == costs[4] < 1.3


def test_the_costs_of_unused_sizes_follow_the_machine():
    costs = PassCosts()
    for rows, seconds in [(1, 1), (4, 1.2)] * 20 + [(1, 0.5)] * 40:
        costs.note(rows, seconds)
    assert costs[1] == pytest.approx(0.5, rel=0.01) and costs[4] < 0.75


def test_ranks_go_by_the_slowest_ones_time_and_count_the_sequences_that_get_tokens():
    costs, work = PassCosts(), Pass()
    for table, (tokens, logit_rows) in enumerate([(4, 4), (1, 1), (3, 0)]):
        work.add_tokens([1] * tokens, table, 0, [])
        work.add_rows(logit_rows, 0, Sampling(), tokens)
    ranks = SimpleNamespace(confer=lambda _, nanoseconds: [[nanoseconds, 10**15]])
    assert costs.timing(lambda _: "outputs", ranks)(work) == "outputs"
    assert (costs[8], costs.sequences) == (pytest.approx(1e6), 2)


def test_a_draft_is_cut_where_its_rows_stop_paying_and_leaves_the_others_dearer_rows():
    costs = KnownCosts(tiled)
    first, second = Draft(costs, worth=0.5, most=15), Draft(costs, worth=0.5, most=15)
    for chance in (0.9, 0.9, 0.9, 0.9, 0.7):  # The last two rows cost 0.25 each, and bring 0.33 and 0.23.
        first.add(7, chance)
    second.add(7, 0.4)
    assert (first.length, second.length, costs.planned_rows) == (4, 0, 5)


def test_a_dear_row_is_taken_for_the_cheap_ones_behind_it():
    draft = Draft(KnownCosts(lambda rows: 1 if rows == 1 else 2.5), worth=1, most=15)
    assert draft.prospect(0.5) == 0 < draft.prospect(0.9)


def test_the_longest_ngram_decides_and_a_draft_extends_the_text():
    ngrams = Ngrams([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3], Odds())
    assert ngrams.guess([]) == (4, ("ngram", 2))
    assert ngrams.guess([4]) == (5, ("ngram", 4))
    assert ngrams.guess([7, 4]) == (6, ("ngram", 1))
    assert ngrams.guess([7]) is None


def test_a_request_starts_from_the_engines_odds_but_is_not_misled_by_its_neighbours():
    shared = Odds()
    lucky, unlucky = Odds(shared), Odds(shared)
    for _ in range(100):
        lucky.learn(UNSEEN, True)
        unlucky.learn(UNSEEN, False)
    assert lucky.chances[UNSEEN] > 0.95 and unlucky.chances[UNSEEN] < 0.05
    assert Odds(shared).chances[UNSEEN] == pytest.approx(0.5, abs=0.02)
    assert model_kind(float("nan")) in shared.chances


def test_a_draft_that_is_right_gains_nearly_all_that_the_prices_allow(load, long, bill):
    # Three guesses and a tile bring four tokens for 1.16. The prompt and the first plain passes take a little more.
    assert speedup(bill, load(long, draft=long.folder), load(long), [PROMPT], seeded(200)) > 3.1


@pytest.mark.parametrize("times", [20, 3])
def test_a_draft_that_is_wrong_costs_next_to_nothing(load, tiny, long, bill, times):
    bill.prices[1] = smaller(times)
    engine = load(long, draft=tiny(max_position_embeddings=1024, seed=1).folder, max_batch=1)
    prompts, params = [random_ids(9, seed) for seed in range(4)], [greedy(100, seed=0, no_repeat_ngram_size=1)] * 4
    assert speedup(bill, engine, load(long, max_batch=1), prompts, params) > 0.97


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_drafts_stop_in_a_full_batch_and_come_back_after_it(load, long, bill, draft):
    engine, plain = load(long, draft="ngram" if draft == "ngram" else long.folder), load(long)
    params = seeded(100, logit_bias={5: 50}) if draft == "ngram" else seeded(100)
    for _ in range(2):
        assert 0.97 < speedup(bill, engine, plain, [random_ids(20, seed) for seed in range(8)], params) < 1.03
        assert speedup(bill, engine, plain, [PROMPT], params) > 2.5


def test_a_draft_model_comes_back_when_it_begins_to_be_right(load, long, bill):
    engine, plain = load(long, draft=long.folder), load(long)
    engine.generate(PROMPT, forcing(PROMPT, random_ids(200), temperature=1, ignore_eos=True))
    assert engine.stats()["drafted"] < 120
    assert speedup(bill, engine, plain, [PROMPT], seeded(200)) > 2


def test_a_long_prompt_is_read_by_the_draft_model_only_if_the_reply_will_repay_it(load, long, bill):
    bill.prices[1] = smaller(4)
    engine = load(long, draft=long.folder)
    engine.generate(PROMPT, seeded(200))
    for prompt, length, reads in [(random_ids(600), 20, False), (random_ids(600), 200, True)]:
        bill.draft_passes.clear()
        engine.generate(prompt, seeded(length))
        assert (sum(bill.draft_passes) > 600) == reads
    bill.draft_passes.clear()
    engine.generate(prompt, seeded(20, seed=1))  # Now its cache has the prompt.
    assert 0 < sum(bill.draft_passes) < 60


def test_ngrams_spare_the_draft_model_where_the_text_repeats(load, long, bill):
    bill.prices[1] = smaller(4)
    engine, text = load(long, draft=long.folder), random_ids(100)
    engine.generate(text, forcing(text, text, ignore_eos=True))
    assert engine.stats()["accepted"] > 65 and len(bill.draft_passes) < 10


def test_exact_weights_can_be_drafted_by_their_saved_int4(load, tiny, tmp_path):
    folder = tiny(hidden_size=128).folder
    save_quantized(folder, tmp_path / "int4", weights="int4")
    engine = load(folder, draft=tmp_path / "int4")
    assert engine.generate(PROMPT, seeded(30)) == load(folder).generate(PROMPT, seeded(30))
    assert engine.stats()["weights"] != "int4" and engine.stats()["accepted"] > 10
