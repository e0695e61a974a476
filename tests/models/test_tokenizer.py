import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece

from lockstep.models.checkpoint.folder import open_folder
from lockstep.models.checkpoint.special_ids import SpecialIds, special_ids
from lockstep.support.errors import CheckpointError
from tests.checkpoints import BOS_ID, EOS_ID, GLM_TOKENS, require_transformers_5, update_json, write_tiny_glm

PLAIN = [
    "green",
    " tea",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "It is",
    "if",
    "é",
    "🦉",
    "鬱",
    " 12345",
    ",",
    " .",
    "n't",
]
ADDED = ["<s>", "</s>", "<|end|>", "<think>", "<|endoftext|>", "<|im_end|>", "[MASK]"]


def texts(fragments, count=200):
    generator = random.Random(0)
    return [
        "",
        *fragments,
        *("".join(generator.choices(fragments, k=generator.randint(2, 7))) for _ in range(count)),
    ]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny().folder, tmp_path / "model")


def test_encodes_and_decodes_as_transformers_does(tokenizer, reference, kind):
    if kind in ("legacy sentencepiece", "converted"):
        require_transformers_5("adds a space before a leading space")
    assert tokenizer.vocab_size == len(reference)
    for text in texts(PLAIN + ADDED):
        assert tokenizer.encode(text, False) == reference.encode(text, add_special_tokens=False), text
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text), text
        for skip in (False, True):
            assert tokenizer.decode(ids, skip) == reference.decode(ids, skip_special_tokens=skip), text


def test_token_id(tokenizer, reference):
    for token, token_id in list(reference.get_vocab().items())[:400]:
        assert tokenizer.token_id(token) == token_id
    assert tokenizer.token_id("no such token") is None


def test_ids_beyond_the_tokenizer_decode_to_nothing(tokenizer):
    ids = tokenizer.encode("green tea", add_special_tokens=False)
    assert tokenizer.decode([tokenizer.vocab_size, *ids, 2**40, -1]) == "green tea"
    assert tokenizer.token_bytes(tokenizer.vocab_size) == b""


def test_a_continuation_adds_exactly_its_text(tokenizer):
    start = tokenizer.encode("green", add_special_tokens=False)
    for text in texts(PLAIN):
        ids = tokenizer.encode_continuation(text)
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
        assert tokenizer.decode(start + ids) == "green" + text


def test_scored_tokens_cover_the_whole_continuation(tokenizer):
    contexts = ["my comp", "It is ", "green", *(f"a{text}" for text in texts(PLAIN))]
    continuations = ["uter", "cold", " tea", *reversed(texts(PLAIN))]
    for context, continuation in zip(contexts, continuations, strict=True):
        given, scored = tokenizer.encode_pair(context, continuation)
        assert [*given, *scored, *tokenizer.suffix] == tokenizer.encode(context + continuation)
        assert given == tokenizer.encode(context)[: len(given)]
        assert b"".join(map(tokenizer.token_bytes, scored)).endswith(continuation.encode())
        assert bool(scored) == bool(continuation)


@pytest.mark.parametrize(
    ("kind", "pair", "expected"),
    [
        ("byte level", ("is comp", "uter"), (["<s>", "i", "s"], [" computer"])),
        ("byte level", ("It is ", "cold"), (["<s>", "It", " is"], [" cold"])),
        ("byte level", ("", "It"), (["<s>"], ["It"])),
        ("byte level", ("<s>It", " is"), (["<s>", "It"], [" is"])),
        ("byte level", ("", "<s>It"), (["<s>"], ["It"])),
        ("vocab and merges", ("", "It"), ([], ["It"])),
        ("sentencepiece", ("green", " tea"), (["<s>", " green"], [" tea"])),
        ("legacy sentencepiece", ("green", " tea"), (["<s>", " green"], [" tea"])),
        ("converted", ("", " tea"), (["<s>"], [" tea"])),
    ],
    scope="function",
)
def test_where_a_pair_is_split(with_tokenizer, kind, pair, expected):
    _, tokenizer = with_tokenizer(kind)
    parts = tokenizer.encode_pair(*pair)
    assert tuple([tokenizer.token_bytes(token_id).decode() for token_id in ids] for ids in parts) == expected


@pytest.mark.hub
def test_a_unigram_model_that_normalises_agrees_with_sentencepiece(with_tokenizer):
    checkpoint, tokenizer = with_tokenizer("unigram")
    pieces = sentencepiece.SentencePieceProcessor(str(checkpoint.folder / "spiece.model"))
    for text in texts([*PLAIN, "ﬁ"]):
        assert tokenizer.encode(text) == pieces.encode(text), text
    assert tokenizer.encode_pair("green", " tea") == (pieces.encode("green"), pieces.encode("tea"))
    assert tokenizer.encode_continuation(" tea") == pieces.encode("tea")
    assert tokenizer.decode(pieces.encode("green") + tokenizer.encode_continuation("ish tea")) == "greenish tea"


def test_glm_wraps_a_text_as_its_authors_do(tmp_path):
    write_tiny_glm(tmp_path)
    tokenizer = open_folder(tmp_path).tokenizer()
    assert tokenizer.encode("[gMASK]") == [GLM_TOKENS[token] for token in ("[CLS]", "[gMASK]", "<|endoftext|>")]
    assert {token: tokenizer.token_id(token) for token in GLM_TOKENS} == GLM_TOKENS
    assert tokenizer.decode(GLM_TOKENS.values(), skip_special_tokens=True) == ""


def test_threads_share_a_tokenizer(with_tokenizer, kind, tokenizer):
    def use(shared, text):
        return shared.encode_continuation(text), shared.decode(shared.encode(text))

    fresh, given = with_tokenizer(kind)[0].tokenizer(), texts(PLAIN + ADDED)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, [fresh] * len(given), given)) == [use(tokenizer, text) for text in given]


def test_bad_text_is_refused(tokenizer):
    with pytest.raises(ValueError, match="character 2 is a lone surrogate"):
        tokenizer.encode("ab\ud800")
    with pytest.raises(TypeError, match="not bytes"):
        tokenizer.encode_pair("a", b"b")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("stored", ["byte level", "vocab and merges"])
def test_files_read_the_same_however_they_were_saved(with_tokenizer, tmp_path, stored, encoding):
    checkpoint, original = with_tokenizer(stored)
    folder = shutil.copytree(checkpoint.folder, tmp_path / "mon modèle")
    for path in [*folder.glob("*.json"), *folder.glob("*.txt")]:
        path.write_text(path.read_text(encoding="utf-8") + "\n\n", encoding=encoding, newline="\r\n")
    resaved = open_folder(folder).tokenizer()
    assert all(resaved.encode(text) == original.encode(text) for text in texts(PLAIN + ADDED))


@pytest.mark.parametrize(
    ("stored", "filename"),
    [
        ("byte level", "tokenizer.json"),
        ("sentencepiece", "tokenizer.model"),
        ("vocab and merges", "merges.txt"),
    ],
)
def test_a_damaged_file_is_named(with_tokenizer, tmp_path, stored, filename):
    folder = shutil.copytree(with_tokenizer(stored)[0].folder, tmp_path / "model")
    (folder / filename).write_text("{ not what it was")
    with pytest.raises(CheckpointError, match=rf"\A.*{filename}.*\Z"):
        open_folder(folder).tokenizer()


def test_a_checkpoint_needs_no_tokenizer(tiny):
    checkpoint = open_folder(tiny(tokenizer=False).folder)
    assert checkpoint.tokenizer() is None
    assert special_ids(checkpoint, None) == SpecialIds(BOS_ID, frozenset([EOS_ID]))


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"),
    [(5, 6, {5, 6}), ([5, 0], None, {0, 5}), (None, [6, 7], {6, 7}), (None, None, set()), (50256, -1, set())],
)
def test_every_eos_counts(folder, in_config, in_generation_config, expected):
    update_json(folder / "config.json", eos_token_id=in_config, bos_token_id=None)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config}))
    checkpoint = open_folder(folder)
    assert special_ids(checkpoint, None) == SpecialIds(None, frozenset(expected))
    assert special_ids(checkpoint, checkpoint.tokenizer()) == SpecialIds(BOS_ID, frozenset({*expected, EOS_ID}))


def test_an_eos_that_is_no_id_is_named(folder):
    update_json(folder / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(CheckpointError, match=r"generation_config\.json: eos_token_id"):
        special_ids(open_folder(folder), None)
