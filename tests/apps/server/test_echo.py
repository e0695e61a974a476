import pytest

from tests.extras import require

require("serve")
pytest.importorskip("openai", reason="needs the openai client")


@pytest.mark.parametrize(("echoed", "ranked"), [(0, 3), (3, 0), (2, 2)])
def test_echo_and_prompt_logprobs_share_one_scoring(served, echoed, ranked):
    def ask(**fields):
        served.engine.reset_prefix_cache()
        before = served.engine.stats()["prefill_tokens"]
        body = {"prompt": [5, 6, 7, 8, 9], "max_tokens": 0} | fields
        [choice] = served.http.post("/v1/completions", json=body).json()["choices"]
        return choice, served.engine.stats()["prefill_tokens"] - before

    both, computed = ask(echo=True, logprobs=echoed, prompt_logprobs=ranked)
    assert both["logprobs"] == ask(echo=True, logprobs=echoed)[0]["logprobs"]
    assert both["prompt_logprobs"] == ask(prompt_logprobs=ranked)[0]["prompt_logprobs"]
    assert computed == 4
