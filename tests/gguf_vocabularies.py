"""Tokenizers as GGUF metadata, the way llama.cpp's converter writes them, and texts that are hard to encode."""

import io
import json
import random

import gguf
import sentencepiece
import tokenizers
from gguf import TokenType

_FRAGMENTS = [
    *" \n\t\r\x0b\x1c\x85\xa0\u3000\u200d\ufeff\ufffd\0\x04'/.,<>|$^~_-aZsStéÉǅſİяЯ中あ한ไ\u0e49\u0301٣²Ⅷ019▁🦉",
    *("  ", " " * 9, "\n\n", "\r\n", "'s", "'LL", "'Re", " the", " tea", "green", "HTTPServer", "12345", "<0x41>"),
]


def hard_texts(count, extra=(), seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices([*_FRAGMENTS, *extra], k=generator.randrange(14))) for _ in range(count)]


def metadata(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def of_pipeline(pipeline, model="gpt2", **keys):
    """The metadata of a BPE tokenizer of the tokenizers library."""
    tokens = [pipeline.id_to_token(index) for index in range(pipeline.get_vocab_size())]
    types = [TokenType.BYTE if token.startswith("<0x") and len(token) == 6 else TokenType.NORMAL for token in tokens]
    for index, added in pipeline.get_added_tokens_decoder().items():
        types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in json.loads(pipeline.to_str())["model"]["merges"]]
    return metadata(model=model, tokens=tokens, token_type=list(map(int, types)), merges=merges, **keys)


def of_sentencepiece(pieces, **keys):
    def type_of(index):
        tests = {"UNKNOWN": pieces.is_unknown, "CONTROL": pieces.is_control, "BYTE": pieces.is_byte}
        return int(TokenType[next((name for name, test in tests.items() if test(index)), "NORMAL")])

    ids = range(len(pieces))
    tokens, scores, types = (list(map(read, ids)) for read in (pieces.id_to_piece, pieces.get_score, type_of))
    return metadata(model="llama", tokens=tokens, scores=scores, token_type=types, **keys)


def with_tokens(vocabulary, token_type, *tokens):
    """A copy of some metadata with more tokens at its end."""
    more = metadata(tokens=list(tokens), token_type=[int(token_type)] * len(tokens), scores=[-1000.0] * len(tokens))
    return vocabulary | {key: vocabulary[key] + values for key, values in more.items() if key in vocabulary}


def train_byte_level(size=3000):
    """Its merges cross every boundary between words, so a text that is split wrongly gets other ids."""
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(hard_texts(4000, seed=1), trainer)
    return pipeline


def train_by_lines():
    """Gemma 4's kind. It has not seen the owl, which therefore falls back to bytes."""
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    pipeline.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    first = ["<bos>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=800, special_tokens=first, show_progress=False)
    texts = [text for text in hard_texts(2000, seed=1) if not {"🦉", "\0", "<"} & set(text)]
    pipeline.train_from_iterator(texts, trainer)
    description = json.loads(pipeline.to_str())
    del description["added_tokens"][1:]  # The bytes are ordinary tokens.
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def train_sentencepiece(add_dummy_prefix=True):
    """Llama 2's kind, or Gemma's without the prefix. It has not seen the owl either."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in hard_texts(2000, seed=1) if not {"🦉", "\0"} & set(text)),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=add_dummy_prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def add_metadata(writer, vocabulary):
    for key, value in vocabulary.items():
        writer.kv_data[0].pop(key, None)
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
