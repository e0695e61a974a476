import random

import pytest

from lockstep.text.detokenizer import Detokenizer


def stream(tokenizer, prompt, ids):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


def byte_ids(tokenizer, data):
    spelled = {tokenizer.token_bytes(token_id): token_id for token_id in range(tokenizer.vocab_size)}
    return [spelled[bytes([byte])] for byte in data]


@pytest.fixture(params=["byte level", "sentencepiece", "converted"])
def small(request, with_tokenizer):
    return with_tokenizer(request.param)[1]


def test_valid_text_streams_without_replacement_characters(tokenizer, reference):
    ids = tokenizer.encode("a 🦉 鬱 green  tea\n é")
    whole = reference.decode(ids, skip_special_tokens=True)
    for split in range(len(ids) + 1):
        # A prompt that ends inside a character leaves it to the completion.
        shown = tokenizer.decode(ids[:split], skip_special_tokens=True).removesuffix("\ufffd")
        assert shown + "".join(stream(tokenizer, ids[:split], ids[split:])) == whole


def test_any_ids_stream_to_their_decoding(tokenizer):
    generator = random.Random(0)
    # The start of a vocabulary has the single bytes, and its end the special tokens.
    candidates = [*range(300), *range(tokenizer.vocab_size - 10, tokenizer.vocab_size + 20)]
    for _ in range(500):
        ids = generator.choices(candidates, k=10)
        split = generator.randrange(6)
        shown = tokenizer.decode(ids[:split], skip_special_tokens=True)
        added = "".join(stream(tokenizer, ids[:split], ids[split:]))
        whole = tokenizer.decode(ids, skip_special_tokens=True)
        assert (shown if whole.startswith(shown) else shown[:-1]) + added == whole


def test_a_character_comes_out_with_its_last_byte(small):
    assert stream(small, [], byte_ids(small, "a🦉".encode())) == ["a", "", "", "", "🦉", ""]


def test_invalid_bytes_do_not_stall(small):
    assert stream(small, [], byte_ids(small, b"\xff\x80\xf0a")) == ["\ufffd", "\ufffd", "", "\ufffda", ""]
    assert stream(small, [], byte_ids(small, b"a\xf0\x9f")) == ["a", "", "", "\ufffd"]


@pytest.mark.parametrize("stored", ["sentencepiece", "converted"])
@pytest.mark.parametrize(
    ("prompt", "tokens", "text"),
    [
        ("green", ["▁tea"], " tea"),
        ("green", ["▁", "▁", "▁if"], "   if"),
        ("green", ["</s>", "▁if"], " if"),
        ("", ["▁tea"], "tea"),
    ],
)
def test_sentencepiece_spaces(with_tokenizer, stored, prompt, tokens, text):
    _, tokenizer = with_tokenizer(stored)
    assert "".join(stream(tokenizer, tokenizer.encode(prompt), map(tokenizer.token_id, tokens))) == text
