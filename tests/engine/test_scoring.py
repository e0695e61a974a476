import math

import pytest

from tests.checkpoints import BOS_ID
from tests.engine.support import PROMPT, assert_near, greedy, logits_of, logprobs_of, random_ids, watch_passes


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_scores_as_transformers(engine, model, temperature):
    pairs = [(random_ids(before), random_ids(after, 1)) for before, after in [(1, 1), (1, 100), (30, 64), (9, 65)]]
    for (context, tokens), score in zip(pairs, engine.score_batch(pairs, temperature, top_logprobs=1), strict=True):
        assert score.token_ids == tokens
        assert_near(score.logprobs, logprobs_of(model, context, tokens, temperature))
        assert score.total == pytest.approx(sum(score.logprobs))
        orders = logits_of(model, context, tokens).argsort(descending=True).tolist()
        assert [top[0][0] for top in score.top_logprobs] == [order[0] for order in orders]
        assert score.ranks == [order.index(token) + 1 for order, token in zip(orders, tokens, strict=True)]


def test_is_greedy(engine):
    best = engine.generate(PROMPT, greedy()).token_ids
    scores = engine.choose(PROMPT, [best, best[:1], [*best[:-1], best[-1] ^ 1], [best[0] ^ 1]])
    assert [score.is_greedy for score in scores] == [True, True, False, False]


@pytest.mark.parametrize("options", [{}, {"max_batch": 2, "prefill_chunk": 5}], ids=str)
def test_each_choice_scores_as_it_does_alone(load, options):
    choices = [random_ids(length, length) for length in (3, 1, 70, 0, 2, 3, 9)]
    alone = load(enable_prefix_caching=False)
    assert load(**options).choose(PROMPT, choices) == [alone.score(PROMPT, choice) for choice in choices]


def test_text_choices_that_split_the_context_differently(engine):
    choices = ["uter", " is", "", "uter is cold"]
    scores = engine.choose("the comp", choices)
    assert scores == engine.choose("the comp", choices, task_mask=None, unidirectional=None)
    assert scores == [engine.score("the comp", choice) for choice in choices]
    assert [engine.decode(score.token_ids) for score in scores] == [" computer", " is", "", " computer is cold"]


def test_scoring_takes_one_token_more_than_the_capacity(load, model):
    engine, ids = load(max_seq_len=32), random_ids(34)
    assert_near(engine.score(ids[:20], ids[20:33]).logprobs, logprobs_of(model, ids[:20], ids[20:33]))
    with pytest.raises(ValueError, match=r"20 tokens.* 14 .* 32"):
        engine.score(ids[:20], ids[20:])


def test_logits_are_reduced_in_chunks(load, tiny):
    engine = load(tiny(max_position_embeddings=512))
    passes = watch_passes(engine)
    engine.perplexity(random_ids(500))
    rows = [size.logit_rows for size in passes]
    assert (sum(rows), max(rows)) == (499, 64)


def context_start(index, window, stride):
    """Where the first window that holds token `index` begins."""
    return min(index - 1, max(0, math.ceil((index + 1 - window) / stride)) * stride)


@pytest.mark.parametrize(("window", "stride"), [(None, None), (8, 3), (8, 7), (2, 1)])
def test_perplexity_token_by_token(load, model, window, stride):
    engine, ids = load(max_seq_len=16), random_ids(30)
    starts = {index: context_start(index, window or 16, stride or 8) for index in range(1, 30)}
    losses = {index: -logprobs_of(model, ids[start:index], [ids[index]])[0] for index, start in starts.items()}
    for mask in (None, [index % 3 == 0 and not 8 < index < 24 for index in range(30)]):
        kept = [loss for index, loss in losses.items() if mask is None or mask[index]]
        result = engine.perplexity(ids, window, stride, mask)
        assert result.tokens == len(kept)
        assert result.nll == pytest.approx(sum(kept) / len(kept), abs=1e-4)
        assert result.perplexity == pytest.approx(math.exp(result.nll))


@pytest.mark.parametrize(("window", "stride"), [(8, 4), (8, 7), (2, 1)])
def test_every_window_starts_with_the_bos_that_the_tokenizer_adds(load, model, window, stride):
    engine, text = load(max_seq_len=window), "The water of the sea is cold, and my tea is green."
    ids = engine.encode(text)
    starts = {index: context_start(index, window, stride) for index in range(1, len(ids))}
    scores = [logprobs_of(model, [BOS_ID, *ids[start + 1 : index]], [ids[index]])[0] for index, start in starts.items()]
    result = engine.perplexity(text, window, stride)
    assert result.tokens == len(scores) > 2 * window
    assert result.nll == pytest.approx(-sum(scores) / len(scores), abs=1e-4)
    assert engine.perplexity(ids, window, stride) == engine.perplexity(f"<s>{text}", window, stride) == result


def test_a_text_that_spells_out_its_bos_gets_only_that_one(engine):
    ids = [BOS_ID, *engine.tokenizer.encode("user: green", add_special_tokens=False)]
    out = engine.generate("<s>user: green", greedy())
    assert out.prompt_token_ids == engine.encode("<s>user: green") == ids
    assert engine.score("<s>user: green", out.token_ids) == engine.score(ids, out.token_ids)
    assert engine.score("<s>user: green", " tea") == engine.score(ids, " tea")
    assert engine.encode("<s><s>user: green") == [BOS_ID, *ids]


def test_windows_that_do_not_overlap(load, model):
    ids, reports = random_ids(33), []
    result = load(max_seq_len=16).perplexity(ids, 16, 16, progress=lambda *report: reports.append(report))
    spans = [(1, 16), (16, 32), (32, 33)]
    total = sum(sum(logprobs_of(model, [ids[first - 1]], ids[first:end])) for first, end in spans)
    assert result.nll == pytest.approx(-total / 32, abs=1e-4)
    assert reports == [(16, 33), (32, 33), (33, 33)]


def test_bad_arguments(engine):
    for call, cause in [
        (lambda: engine.score([1], [320]), "continuation"),
        (lambda: engine.score([1], [2], temperature=-1), "temperature"),
        (lambda: engine.score_batch([([1], [2], [3])]), "pairs"),
        (lambda: engine.choose("a", "bc"), "choices"),
        (lambda: engine.choose("a", ["b"], task_mask=True), "GLM"),
        (lambda: engine.perplexity([1]), "no token"),
        (lambda: engine.perplexity([1, 2], loss_mask=[1, 0]), "no token"),
        (lambda: engine.perplexity([1, 2], loss_mask=[1]), "loss_mask"),
        (lambda: engine.perplexity([1, 2], window=129), "window"),
        (lambda: engine.perplexity([1, 2], window=4, stride=5), "stride"),
        (lambda: engine.perplexity([1, 2], task_mask=True), "GLM"),
        (lambda: engine.perplexity([1, 2], progress=True), "progress"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    assert engine.stats()["prefill_tokens"] == 0
