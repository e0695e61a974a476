"""How byte-level vocabularies cut a text into words. A GGUF file holds only the name of its rule."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each one cuts up the pieces that those before it left.
    whole_words: bool = False  # True if a word that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # This holds for a file that does not say.


_SPACES = r"\s+(?!\S)|\s+"  # The last space of a run is left to the word that follows.
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes one space or sign before it.
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's rule, in which a word is any run of letters."""
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", number, signs, r"\s*[\r\n]+", _SPACES])


def _by_case(number: str, ending: str = "") -> str:
    """GPT-4o's rule, in which a capital starts a new word. llama.cpp knows the case of ASCII letters only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", _SPACES])


_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo granite-docling": Splitting((_GPT2,)),
    "smollm refact starcoder command-r exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "dbrx smaug-bpe": Splitting((_by_letters(_THREE_DIGITS),)),
    "llama3 llama-v3 llama-bpe falcon3 lfm2": Splitting((_by_letters(_THREE_DIGITS),), whole_words=True, adds_bos=True),
    "qwen2 deepseek-r1-qwen megrez": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitting((_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
}
# The keys are the values of `tokenizer.ggml.pre`.
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
