"""Lockstep and llama.cpp give a text the same ids, for every kind of vocabulary that Lockstep reads."""

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

llama_cpp = pytest.importorskip("llama_cpp", reason="needs the bench extra")

from gguf import GGUFWriter, TokenType  # noqa: E402

from lockstep.text.tokenizer import load_gguf_tokenizer  # noqa: E402
from lockstep.text.vocabularies.gguf.splitting import SPLITTINGS  # noqa: E402
from tests import gguf_vocabularies as vocabularies  # noqa: E402
from tests.gguf_vocabularies import hard_texts, metadata, of_pipeline, of_sentencepiece, with_tokens  # noqa: E402

PUBLISHED = {
    "openai-community/gpt2": "gpt-2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm",
    "HuggingFaceTB/SmolLM3-3B": "smaug-bpe",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "refact",
}


@pytest.fixture
def compare(tmp_path):
    def compare(vocabulary, added=()):
        writer = GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
        vocabularies.add_metadata(writer, vocabulary)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        theirs = llama_cpp.Llama(str(tmp_path / "vocabulary.gguf"), vocab_only=True, verbose=False)
        ours = load_gguf_tokenizer(vocabulary)
        for text in hard_texts(3000, added):
            ids = ours.encode(text)
            assert ids == theirs.tokenize(text.encode(), add_bos=True, special=True), text
            for token in set(ids):
                assert ours.token_bytes(token)[:32] == theirs.detokenize([token], special=True)[:32], token

    return compare


@pytest.fixture(scope="module")
def byte_level():
    """Half of its merges are left out, so that some words are tokens that no merge makes."""
    vocabulary = of_pipeline(vocabularies.train_byte_level(), bos_token_id=3000, eos_token_id=3001)
    del vocabulary["tokenizer.ggml.merges"][1500:]
    return with_tokens(with_tokens(vocabulary, TokenType.CONTROL, "<s>", "</s>"), TokenType.USER_DEFINED, "s> é >")


@pytest.mark.filterwarnings("ignore:This GGUF file does not say")
@pytest.mark.parametrize("pre", SPLITTINGS)
def test_every_rule_for_splitting_words(compare, byte_level, pre):
    compare(byte_level | metadata(pre=pre), ["<s>", "</s>", " é >"])


@pytest.mark.parametrize(("name", "pre"), PUBLISHED.items())
def test_published_vocabularies(compare, name, pre):
    pipeline = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    added = [token.content for token in pipeline.get_added_tokens_decoder().values()]
    compare(of_pipeline(pipeline, pre=pre), added[:20])


@pytest.mark.parametrize("name", ["Llama 2", "Phi-3"])
@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": False, "add_eos_token": True}, {"scores": [0.0] * 603}])
def test_scored_tokens(compare, name, keys):
    vocabulary = with_tokens(of_sentencepiece(vocabularies.train_sentencepiece()), TokenType.CONTROL, "<|endoftext|>")
    vocabulary = with_tokens(vocabulary, TokenType.USER_DEFINED, "<think>", "   ")
    compare(vocabulary | metadata(**keys) | {"general.name": name}, ["<s>", "</s>", "<|endoftext|>", "<think>"])


def test_gemma_4s_kind(compare):
    vocabulary = of_pipeline(vocabularies.train_by_lines(), "gemma4", bos_token_id=0, add_bos_token=False)
    vocabulary = with_tokens(vocabulary, TokenType.NORMAL, "<eos>", "</s>", "<|tool_response>", "\n" * 11)
    compare(vocabulary, ["<bos>", "<eos>", "</s>", "<|tool_response>", "\n" * 11])
