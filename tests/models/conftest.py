"""One checkpoint for each way of storing a tokenizer."""

import io
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

from lockstep.models.checkpoint.folder import open_folder
from tests.checkpoints import CHAT_TEMPLATE, update_json, write_tiny_glm

CORPUS = [
    "I like green tea if it is cold.",
    "It is my computer, the sea is green",
    "a cup of tea, if you like",
]
LLAMA_SETTINGS = {
    "tokenizer_class": "LlamaTokenizer",
    "add_bos_token": True,
    "legacy": False,
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "chat_template": CHAT_TEMPLATE,
    "added_tokens_decoder": {
        "320": {"content": "<|end|>", "special": True, "rstrip": True, "normalized": False},
        "321": {"content": "<think>", "special": False, "normalized": False},
    },
}


def write_sentencepiece(folder):
    """Llama 2's kind: BPE with byte fallback and no normalisation."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    update_json(folder / "tokenizer_config.json", **LLAMA_SETTINGS)


def write_legacy_sentencepiece(folder):
    write_sentencepiece(folder)
    update_json(folder / "tokenizer_config.json", legacy=True, add_eos_token=True)


def write_converted(folder):
    """The same as a tokenizer.json, in the old form whose normaliser prepends the space."""
    write_sentencepiece(folder)
    pipeline = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    pipeline.normalizer, pipeline.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    pipeline.enable_truncation(3)
    pipeline.enable_padding(length=40, pad_token="<unk>")
    pipeline.save(str(folder / "tokenizer.json"))


def write_converted_for_mistral(folder):
    """transformers runs this family's file as it is written."""
    write_converted(folder)
    update_json(folder / "config.json", model_type="mistral")


def write_vocab_and_merges(folder):
    write_tiny_glm(folder)
    update_json(folder / "config.json", model_type="gpt2")
    update_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


def write_unigram(folder):
    shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), folder)


WRITERS = {
    "sentencepiece": write_sentencepiece,
    "legacy sentencepiece": write_legacy_sentencepiece,
    "converted": write_converted,
    "converted for mistral": write_converted_for_mistral,
    "vocab and merges": write_vocab_and_merges,
}
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.fixture(scope="session")
def with_tokenizer(tiny, tmp_path_factory):
    """`with_tokenizer(kind)` is a checkpoint and its tokenizer."""
    opened = {}

    def locate(kind):
        if kind in PUBLISHED:
            return kind
        if kind == "byte level":
            return tiny().folder
        folder = shutil.copytree(tiny(tokenizer=False).folder, tmp_path_factory.mktemp("tokenizer") / "model")
        (WRITERS | {"unigram": write_unigram})[kind](folder)
        return folder

    def get(kind):
        if kind not in opened:
            checkpoint = open_folder(locate(kind))
            opened[kind] = checkpoint, checkpoint.tokenizer()
        return opened[kind]

    return get


@pytest.fixture(
    scope="session",
    params=["byte level", *WRITERS, *(pytest.param(name, marks=pytest.mark.hub) for name in PUBLISHED)],
)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def tokenizer(with_tokenizer, kind):
    return with_tokenizer(kind)[1]


@pytest.fixture(scope="session")
def reference(with_tokenizer, kind):
    """The same tokenizer in transformers."""
    return transformers.AutoTokenizer.from_pretrained(with_tokenizer(kind)[0].folder)
