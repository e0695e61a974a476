"""Speculation, beside plain decoding. It needs a chat model, and SmolLM2-135M must have the same tokenizer."""

from collections.abc import Callable, Iterator, Mapping

from bench.calibrated import calibrated
from bench.contest import SPEED, Contest, comparison, decode_rate
from bench.material import HEADLINE, english
from bench.sides import Side
from bench.turns import Figure

SUBJECTS = (
    "a lighthouse keeper", "a night train", "an old orchard", "a lost letter", "a river in flood", "a bakery",
    "a travelling circus", "a snowed-in village", "a clockmaker", "a desert caravan", "a ferry crossing",
)  # fmt: skip
FULL_BATCH = 8  # This is an engine's default `max_batch`.
HARMLESS = 0.97  # A draft that does not help may cost this little.
SMALL, NGRAM = "135M int4 drafts", "n-gram drafts"


def _story(turn: int) -> list:
    return [[{"role": "user", "content": f"Write a long story about {SUBJECTS[turn % len(SUBJECTS)]}."}]]


def _edit(turn: int) -> list:
    paragraphs = [paragraph for paragraph in english().split("\n\n") if 350 < len(paragraph) < 450]
    text = paragraphs[turn % len(paragraphs)].replace(" the ", " teh ", 2)
    return [[{"role": "user", "content": f"Fix the spelling in this text, and change nothing else.\n\n{text}"}]]


def _stories(turn: int) -> list:
    return [f"The story of {SUBJECTS[(turn + row) % len(SUBJECTS)]}" for row in range(FULL_BATCH)]


def _race(
    contest: Contest, task: str, prompts: Callable[[int], list], plain: Side,
    drafted: Mapping[str, tuple[Side, float | None]], new: int = 64, temperature: float = 0,
) -> Iterator[Figure]:  # fmt: skip
    """Each drafted side is given with its target. A batch is timed whole, and one request from its first token."""

    def generate(side: Side, turn: int) -> dict:
        return side.call("generate", prompts(turn), new, temperature=temperature, seed=turn)

    def speed(reply: dict) -> float:
        return decode_rate(reply, new) if len(reply["tokens"]) == 1 else len(reply["tokens"]) * new / reply["total"]

    replies = contest.race(generate, {"plain": plain} | {name: side for name, (side, _) in drafted.items()})
    for name, (_, target) in drafted.items():
        if [reply["tokens"] for reply in replies[name]] != [reply["tokens"] for reply in replies["plain"]]:
            raise RuntimeError(f"{name} changed the tokens")
        ours, theirs = (list(map(speed, replies[side])) for side in (name, "plain"))
        yield Figure(f"{task}, {name}", SPEED, ours, "no draft", theirs, target)


@comparison(HEADLINE)
def drafts(contest: Contest) -> Iterator[Figure]:
    """int8 drafted by an uncalibrated int4 135M and by n-grams: open prose, an edit, and a full batch."""
    plain = contest.shared("int8")
    small, ngram = contest.lockstep("int8", draft="135M", draft_weights="int4"), contest.lockstep("int8", draft="ngram")
    yield from _race(
        contest, "Open prose, int8, greedy", _story, plain, {SMALL: (small, 1.8), NGRAM: (ngram, HARMLESS)}
    )
    yield from _race(contest, "Open prose, int8, at 0.7", _story, plain, {SMALL: (small, 1.8)}, temperature=0.7)
    yield from _race(contest, "Copy and edit, int8", _edit, plain, {NGRAM: (ngram, None)}, new=48)
    both = {SMALL: (small, HARMLESS), NGRAM: (ngram, HARMLESS)}
    yield from _race(contest, f"Full batch of {FULL_BATCH}, int8, at 0.7", _stories, plain, both, 24, 0.7)


@comparison(HEADLINE)
def self_draft(contest: Contest) -> Iterator[Figure]:
    """Exact weights drafted by their own calibrated int4, on open prose."""
    ours = contest.lockstep(draft=str(calibrated(contest.model, "int4").folder), draft_weights="int4")
    yield from _race(contest, "Open prose, exact, greedy", _story, contest.shared(), {"own int4 drafts": (ours, 1.5)})
