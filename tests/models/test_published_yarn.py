"""A checkpoint whose YaRN has a key that transformers passes over, as DeepSeek-R1-0528-Qwen3-8B's has."""

import shutil

import pytest
import torch

from lockstep import Engine
from tests.checkpoints import update_json
from tests.engine.support import QUIET, assert_near, in_transformers, logprobs_of, random_ids

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "attn_factor": 0.9}


def test_attn_factor_loads_and_scores_as_in_transformers_past_the_original_length(tiny, tmp_path):
    folder, ids = shutil.copytree(tiny("qwen3").folder, tmp_path / "model"), random_ids(100)
    update_json(folder / "config.json", "rope_parameters", rope_theta=1e4, rope_scaling=YARN)
    with pytest.warns(UserWarning, match="attn_factor is ignored"), Engine.load(folder, **QUIET) as engine:
        logprobs = engine.score([1], ids).logprobs
    assert_near(logprobs, logprobs_of(in_transformers(folder), [1], ids))
    assert torch.tensor(logprobs).dist(torch.tensor(logprobs_of(tiny("qwen3").model, [1], ids))) > 0.1
