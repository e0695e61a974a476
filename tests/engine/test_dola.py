import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lockstep.engine.methods.dola import candidate_layers
from tests.checkpoints import EOS_ID
from tests.engine.support import GPT2, PROMPT, assert_near, greedy, joined, pick, random_ids, seeded

CASES = json.loads((Path(__file__).parents[1] / "fixtures/dola.json").read_text())["cases"]
PENALTY = {"repetition_penalty": 1.2}


def contrast(model, ids, layers):
    """log P, and log P - log Q for the layer furthest from the last."""
    outputs = model(torch.tensor([ids]), output_hidden_states=True)
    final = outputs.logits[0, -1].double().softmax(0)

    def distance(early):
        mean = (final + early) / 2
        return (mean * (mean / final).log()).sum() + (mean * (mean / early).log()).sum()

    candidates = (model.lm_head(outputs.hidden_states[layer][0, -1]).double().softmax(0) for layer in layers)
    return final.log().float(), (final / max(candidates, key=distance)).log().float()


@pytest.mark.parametrize(
    ("family", "choice", "layers"),
    [("llama", "low", [0, 2]), ("llama", "high", [4, 6]), ("llama", [1, 7, 8], [1, 7]), ("gemma2", "low", [2])],
)
def test_as_a_naive_loop(load, tiny, family, choice, layers):
    checkpoint = tiny(family, num_hidden_layers=8)
    engine = load(checkpoint)
    out = engine.generate(PROMPT, greedy(6, dola_layers=choice, return_scores=True, **PENALTY))
    renormalised = []
    for step, token in enumerate(out.token_ids):
        ids = PROMPT + out.token_ids[:step]
        final, scores = contrast(checkpoint.model, ids, layers)
        renormalised.append(scores.log_softmax(0))
        scores[final.exp() < 0.1 * final.exp().max()] = -torch.inf
        scores[ids] = torch.where(scores[ids] < 0, scores[ids] * 1.2, scores[ids] / 1.2)
        assert token == scores.argmax()
        assert_near(out.scores[step], scores, 1e-3)
    assert engine.score(PROMPT, out.token_ids).logprobs == out.logprobs
    scored = engine.score(PROMPT, out.token_ids, dola_layers=choice)
    assert_near(scored.logprobs, pick(torch.stack(renormalised), out.token_ids), 1e-3)


@pytest.mark.hub
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['model']}-{case['dola_layers']}")
def test_the_tokens_of_transformers_4_52(request, case):
    engine = request.getfixturevalue("gpt2" if case["model"] == GPT2 else "smol")
    params = greedy(12, dola_layers=case["dola_layers"], ignore_eos=False, **PENALTY)
    assert engine.generate(case["prompt"], params).token_ids == case["token_ids"]


def test_sampled_batched_and_streamed(load, tiny):
    checkpoint, prompts = tiny(num_hidden_layers=8), [random_ids(length, length) for length in (1, 9, 30)]
    params = [seeded(dola_layers="low", **PENALTY), seeded(), seeded(dola_layers="high", top_k=3, **PENALTY)]
    alone = list(map(load(checkpoint).generate, prompts, params))
    engine = load(checkpoint, prefill_chunk=4, draft="ngram", threads=2)
    assert engine.generate_batch(prompts, params) == alone
    assert list(map(joined, map(engine.stream, prompts, params))) == alone
    choices = [[1, 2, 3], [4], [5, 6]]
    scores = [engine.score(PROMPT, choice, 0.7, "low") for choice in choices]
    assert engine.choose(PROMPT, choices, 0.7, "low") == scores


def test_masks_come_before_the_cut(engine):
    plausible = (
        engine.generate(PROMPT, greedy(1, dola_layers="low", return_scores=True, **PENALTY)).scores[0].isfinite()
    )
    stops = plausible.nonzero()[:, 0].tolist()
    out = engine.generate(PROMPT, greedy(1, dola_layers="low", min_tokens=1, stop_token_ids=stops, **PENALTY))
    assert out.token_ids[0] not in [*stops, EOS_ID]


@pytest.mark.parametrize(
    ("count", "tied", "low", "high"),
    [
        (1, True, [0], [0]),
        (2, True, [1], [1]),
        (4, True, [2], [2]),
        (12, True, [2, 4], [6, 8, 10]),
        (12, False, [0, 2, 4], [6, 8, 10]),
        (50, False, range(0, 20, 2), range(30, 50, 2)),
    ],
)
def test_candidate_layers(count, tied, low, high):
    config = SimpleNamespace(layers=[None] * count, tied=tied)
    assert [candidate_layers(choice, config) for choice in ("low", "high")] == [list(low), list(high)]


def test_warns_of_repetition_and_refuses_beams(engine):
    with pytest.warns(UserWarning, match="repetition_penalty"):
        engine.generate(PROMPT, greedy(1, dola_layers="low"))
    with pytest.raises(ValueError, match="dola_layers"):
        engine.beam_search(PROMPT, greedy(dola_layers="low"))
