"""Calls that are right in other engines get a message that says what to call here."""

import pytest
import torch

from lockstep import Chat, Engine, InvalidTypeError

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("arguments", "options"), [(["name"], {}), (["name"], {"weights": "int8"}), ([], {"model": "name"}), ([], {})]
)
def test_the_constructor_points_to_load(arguments, options):
    with pytest.raises(TypeError, match=r"Engine\.load\(model"):
        Engine(*arguments, **options)


@pytest.mark.parametrize("call", ["generate", "stream", "submit", "beam_search"])
def test_a_list_of_prompts_points_to_generate_batch(engine, call):
    for prompts in ["a", "b"], [[1, 2], [3]], torch.tensor([[1, 2]]), [MESSAGES], [Chat(MESSAGES)]:
        with pytest.raises(InvalidTypeError, match="generate_batch") as refusal:
            getattr(engine, call)(prompts)
        assert refusal.value.param == "prompt"
