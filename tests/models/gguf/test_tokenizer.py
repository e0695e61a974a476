"""The tokenizer inside a file. bench/suites/test_gguf_tokenizer.py compares it with llama.cpp itself."""

import re

import pytest
import tokenizers
from gguf import TokenType
from huggingface_hub import hf_hub_download

from lockstep import Engine, SamplingParams
from lockstep.support.errors import CheckpointError
from lockstep.text.detokenizer import Detokenizer
from lockstep.text.tokenizer import load_gguf_tokenizer
from tests import gguf_vocabularies as vocabularies
from tests.checkpoints import BOS_ID, CHAT_TEMPLATE, EOS_ID
from tests.engine.support import QUIET, seeded
from tests.extras import needs
from tests.gguf_vocabularies import add_metadata, hard_texts, metadata, of_pipeline, of_sentencepiece, with_tokens

TEXTS = hard_texts(400)
LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
BYTES = metadata(model="gpt2", pre="gpt-2", tokens=LETTERS, token_type=[1] * 256, merges=[])
MESSAGES = [{"role": "user", "content": "Is the tea green?"}]


@pytest.fixture(scope="module")
def pieces():
    return vocabularies.train_sentencepiece()


def spelled(vocabulary, text):
    return [vocabulary["tokenizer.ggml.tokens"][index] for index in load_gguf_tokenizer(vocabulary).encode(text)]


def assert_encodes_as(tokenizer, encode, lossless=lambda text: True):
    """It must also stream the text back."""
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == encode(text), text
        if lossless(text):
            stream = Detokenizer(tokenizer, [])
            assert "".join(map(stream.add, ids)) + stream.finish() == tokenizer.decode(ids) == text


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "pre"), [("openai-community/gpt2", "gpt-2"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm")]
)
def test_a_published_vocabulary_encodes_as_its_own_file(name, pre):
    pipeline = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer = load_gguf_tokenizer(of_pipeline(pipeline, pre=pre))
    for text in filter(lambda text: "\x04" not in text and "\x1c" not in text, TEXTS):  # SmolLM2 lacks some bytes.
        assert tokenizer.encode(text) == pipeline.encode(text).ids, text


@pytest.mark.parametrize("spaced", [True, False])
def test_scored_tokens_encode_as_in_sentencepiece(spaced):
    pieces = vocabularies.train_sentencepiece(add_dummy_prefix=spaced)
    tokenizer = load_gguf_tokenizer(of_sentencepiece(pieces, add_space_prefix=spaced))
    assert_encodes_as(tokenizer, pieces.encode, lambda text: "▁" not in text)
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_continuation("green 🦉"))) == "green 🦉".encode()


def test_gemma_4s_kind_encodes_as_in_tokenizers_and_always_adds_bos():
    pipeline = vocabularies.train_by_lines()
    tokenizer = load_gguf_tokenizer(of_pipeline(pipeline, "gemma4", bos_token_id=0, add_bos_token=False))
    assert_encodes_as(tokenizer, lambda text: pipeline.encode(text).ids, lambda text: "▁" not in text)
    assert tokenizer.prefix == (0,)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| 12345| e|\u0301!/|\n|/|x"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|5| e|\u0301!/|\n|/|x"),
        ("llama-bpe", "I|'M| camelCase| |123|45| e|\u0301!/\n|/x"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|5| e|\u0301!/\n|/x"),
        ("qwen35", "I|'M| camelCase| |1|2|3|4|5| e\u0301|!/\n|/x"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|5| e\u0301|!/\n/|x"),
        ("gpt-4o", "I'M| camel|Case| |123|45| e\u0301|!/\n/|x"),
    ],
)
def test_each_rule_cuts_a_text_into_its_own_words(pre, words):
    """The vocabulary has every stretch of the text, so each word becomes one token."""
    text = "I'M camelCase 12345 e\u0301!/\n/x"
    [(letters, _)] = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
    spans = [(start, stop) for stop in range(len(letters) + 1) for start in range(stop - 1)]
    merges = [f"{letters[start:cut]} {letters[cut:stop]}" for start, stop in spans for cut in range(start + 1, stop)]
    vocabulary = with_tokens(BYTES, TokenType.NORMAL, *dict.fromkeys(letters[start:stop] for start, stop in spans))
    tokenizer = load_gguf_tokenizer(vocabulary | metadata(pre=pre, merges=merges))
    assert "|".join(tokenizer.decode([index]) for index in tokenizer.encode(text)) == words


def test_only_some_rules_take_a_word_whole_that_no_merge_makes():
    vocabulary = with_tokens(BYTES, TokenType.NORMAL, "tea")
    assert spelled(vocabulary | metadata(pre="llama-bpe"), "tea") == ["tea"]
    assert spelled(vocabulary | metadata(pre="dbrx"), "tea") == ["t", "e", "a"]


def test_a_byte_without_a_token_is_dropped_and_keeps_its_neighbours_apart():
    vocabulary = metadata(model="gpt2", pre="gpt-2", tokens=["a", "b", "ab"], merges=["a b", "a c"])
    assert spelled(vocabulary, "abacb") == ["ab", "a", "b"]


def test_equal_scores_merge_from_the_left_and_an_unknown_character_needs_no_bytes():
    vocabulary = metadata(model="llama", tokens=["<unk>", "<s>", "</s>", "a", "b", "ba", "ab"], add_space_prefix=False)
    assert spelled(vocabulary, "aba?bab") == ["<s>", "ab", "a", "<unk>", "ba", "b"]


def test_added_tokens_are_cut_out_longest_first_and_only_control_tokens_are_special():
    vocabulary = with_tokens(BYTES, TokenType.CONTROL, "<go>")
    vocabulary = with_tokens(vocabulary, TokenType.USER_DEFINED, "> é >>", "<|im_end|>")
    tokenizer = load_gguf_tokenizer(with_tokens(vocabulary, TokenType.UNUSED, "[PAD259]"))
    assert spelled(vocabulary, "<go> é >><go>") == ["<", "g", "o", "> é >>", "<go>"]
    assert (tokenizer.all_special_ids, tokenizer.vocab_size) == ([256, 258], 259)
    assert tokenizer.decode(range(256, 260)) == "<go>> é >><|im_end|>"
    assert tokenizer.decode(range(256, 260), skip_special_tokens=True) == "> é >>"


@pytest.mark.parametrize(("name", "after"), [("Llama 2", "\n tea"), ("Phi-3-mini", "tea")])
def test_a_space_follows_an_added_token_which_in_phi_3_first_swallows_those_of_the_text(pieces, name, after):
    vocabulary = with_tokens(of_sentencepiece(pieces), TokenType.CONTROL, "<|user|>") | {"general.name": name}
    assert load_gguf_tokenizer(vocabulary).encode("<|user|>\n tea") == [1, len(pieces), *pieces.encode(after)]


@pytest.mark.parametrize(
    ("keys", "wrapping"),
    [
        ({}, ((), ())),
        ({"pre": "llama-bpe"}, ((256,), ())),
        ({"pre": "llama-bpe", "add_bos_token": False}, ((), ())),
        ({"add_bos_token": True, "add_eos_token": True}, ((256,), (257,))),
        ({"add_bos_token": True, "bos_token_id": 2**32 - 1}, ((), ())),
    ],
)
def test_the_file_or_else_its_rule_says_what_goes_round_a_text(keys, wrapping):
    vocabulary = with_tokens(BYTES, TokenType.CONTROL, "<s>", "</s>") | metadata(bos_token_id=256, eos_token_id=257)
    tokenizer = load_gguf_tokenizer(vocabulary | metadata(**keys))
    assert (tokenizer.prefix, tokenizer.suffix) == wrapping


@pytest.mark.parametrize("vocabulary", [{}, metadata(model="none"), metadata(model="no_vocab")])
def test_a_file_may_have_no_tokenizer(vocabulary):
    assert load_gguf_tokenizer(vocabulary) is None


def test_a_file_that_names_no_rule_draws_a_warning():
    with pytest.warns(UserWarning, match="does not say how its tokenizer splits words"):
        assert spelled(BYTES | metadata(pre=""), "a b") == ["a", "Ġ", "b"]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (metadata(model="t5"), "model is 't5': pass .* `tokenizer` option"),
        (metadata(model=["gpt2"]), "model must be a string"),
        (metadata(tokens=None), "tokens is missing"),
        (metadata(tokens=[]), "tokens is empty"),
        (metadata(tokens=[1, 2]), "tokens must be a list of strings"),
        (metadata(token_type=[1]), "token_type has 1 entries for 256 tokens"),
        (metadata(merges=None), "merges is missing"),
        (metadata(merges=["ab"]), "merges holds 'ab'"),
        (metadata(model="llama", scores="high"), "scores must be a list of numbers"),
        (metadata(model="llama", scores=[1e300] * 256), "not a sentencepiece vocabulary"),
        (metadata(bos_token_id="<s>"), "bos_token_id must be an integer"),
        (metadata(add_bos_token="yes"), "add_bos_token must be true or false"),
        ({"tokenizer.chat_template": 1}, "chat_template must be a string"),
    ],
)
def test_what_cannot_be_read_is_named(changed, message):
    with pytest.raises(CheckpointError, match=message):
        load_gguf_tokenizer({key: value for key, value in (BYTES | changed).items() if value is not None})


@pytest.fixture
def tiny_file(tiny, convert, write):
    """`tiny_file()` is a file that holds the tiny Llama with its tokenizer."""

    def tiny_file(**keys):
        pipeline, conversion = tokenizers.Tokenizer.from_file(str(tiny().folder / "tokenizer.json")), convert()
        keys = {"pre": "gpt-2", "bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "add_bos_token": True} | keys
        add_metadata(conversion.writer, of_pipeline(pipeline, **keys))
        templates = {"tool_use": "Tools!", "default": CHAT_TEMPLATE}
        conversion.writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
        return write(conversion)

    return tiny_file


def test_a_file_chats_as_it_does_with_the_original_tokenizer(tiny, tiny_file):
    with Engine.load(tiny_file(), **QUIET) as own, Engine.load(tiny_file(), tokenizer=tiny().folder, **QUIET) as other:
        assert_encodes_as(own.tokenizer, lambda text: other.tokenizer.encode(text, add_special_tokens=False))
        assert own.tokenizer.special_tokens_map == other.tokenizer.special_tokens_map
        assert own.tokenizer.encode_chat(MESSAGES) == other.tokenizer.encode_chat(MESSAGES)
        assert own.generate("The sea", seeded()) == other.generate("The sea", seeded())


def test_an_unknown_rule_is_an_error_unless_another_tokenizer_is_passed(tiny, tiny_file):
    path = tiny_file(pre="newest")
    with pytest.raises(CheckpointError, match=r"pre is 'newest': pass .* `tokenizer` option"):
        Engine.load(path, **QUIET)
    with pytest.warns(UserWarning, match="draft model's tokens cannot be compared"):
        engine = Engine.load(path, tokenizer=tiny().folder, draft=path, **QUIET)
    with engine:
        assert engine.tokenizer.encode("") == [BOS_ID]


@needs("constrained")
def test_a_grammar_works_with_scored_tokens_and_padding(pieces, convert, write):
    vocabulary = with_tokens(of_sentencepiece(pieces), TokenType.UNUSED, *(f"[PAD{index}]" for index in range(40)))
    conversion, pattern = convert(vocab_size=len(pieces) + 40), "(green|🦉) tea [0-9]{2}</s>"
    add_metadata(conversion.writer, vocabulary | metadata(eos_token_id=2))
    with Engine.load(write(conversion), **QUIET) as engine:
        for completion in engine.generate_batch(["It is"], SamplingParams(regex=pattern, seed=0, max_tokens=40), n=4):
            assert re.fullmatch(pattern, completion.text)
            assert max(completion.token_ids) < len(pieces)
