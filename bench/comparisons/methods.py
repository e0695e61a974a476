"""Scoring and the decoding methods, with exact weights."""

from collections.abc import Callable, Iterator
from functools import partial

from bench.contest import Contest, comparison, decode_rate
from bench.material import english
from bench.sides import Side, with_libraries
from bench.turns import Figure

SPEED = "tokens/s"
SUBJECTS = ("a lighthouse keeper", "a night train", "an old orchard", "a lost letter", "a river in flood", "a bakery")


def _transformers(contest: Contest, target: float, name: str = "transformers", **options: object) -> dict:
    """The target is set against float32, which gives the same results as Lockstep. bfloat16 does not."""
    return {
        f"{name} float32": (contest.transformers("float32", **options), target),
        f"{name} bfloat16": (contest.transformers("bfloat16", **options), None),
    }


@comparison("135M")
def choices(contest: Contest) -> Iterator[Figure]:
    """Four choices of 8 tokens after a context of 400, beside transformers, which also computes it once."""

    def milliseconds(side: Side, turn: int) -> float:
        return 1e3 * side.call("choose", contest.passages(400, 1, turn)[0], contest.passages(8, 4, turn + 1))["total"]

    yield from contest.against("Four choices", "ms", milliseconds, contest.lockstep(), _transformers(contest, 3))


@comparison("135M")
def rollouts(contest: Contest) -> Iterator[Figure]:
    """Eight samples of 48 tokens from one prompt of 128, beside transformers."""
    speed = contest.throughput(1, 128, 48, samples=8)
    yield from contest.against("Eight rollouts", SPEED, speed, contest.lockstep(), _transformers(contest, 4))


@comparison("135M")
def perplexity(contest: Contest) -> Iterator[Figure]:
    """The speed and peak memory for 10,240 tokens, beside those for 1,024. One round."""

    def measure(length: int) -> tuple[float, float]:
        with contest.lockstep() as ours:
            ours.call("perplexity", contest.passages(1024, 1, 1)[0], 512)
            return length / ours.call("perplexity", contest.passages(length)[0], 512), ours.call("peak_megabytes")

    long, short = measure(10_240), measure(1024)
    yield Figure("Perplexity of 10,240 tokens", SPEED, [long[0]], "1,024 tokens", [short[0]], 0.9)
    yield Figure("Peak memory in that", "MB", [long[1]], "1,024 tokens", [short[1]], at_most=1.05)


@comparison("135M")
def dola(contest: Contest) -> Iterator[Figure]:
    """DoLa on the high layers, beside transformers 4.52, which has it built in."""
    peers = _transformers(contest, 3, "transformers 4.52", environment=with_libraries("transformers-4.52"))
    yield from contest.against("DoLa", SPEED, contest.throughput(1, 32, 32, dola="high"), contest.lockstep(), peers)


@comparison("135M")
def beams(contest: Contest) -> Iterator[Figure]:
    """Four beams, beside transformers."""
    speed = contest.throughput(1, 32, 32, beams=4)
    yield from contest.against("Four beams", SPEED, speed, contest.lockstep(), _transformers(contest, 3))


@comparison("360M")
def speculation(contest: Contest) -> Iterator[Figure]:
    """N-gram drafts, and SmolLM2-135M at int8 as a draft model, beside plain decoding. Needs a chat model."""
    paragraphs = [paragraph for paragraph in english().split("\n\n") if 550 < len(paragraph) < 750]

    def edit(turn: int) -> str:
        text = paragraphs[turn % len(paragraphs)].replace(" the ", " teh ", 2)
        return f"Fix the spelling mistakes in this text, and change nothing else.\n\n{text}"

    def story(turn: int) -> str:
        return f"Write a long story about {SUBJECTS[turn % len(SUBJECTS)]}."

    def generate(task: Callable[[int], str], side: Side, turn: int) -> dict:
        return side.call("generate", [[{"role": "user", "content": task(turn)}]], 96)

    sides = {
        "plain": contest.lockstep(),
        "n-gram drafts": contest.lockstep(draft="ngram"),
        "135M int8 drafts": contest.lockstep(draft="135M", draft_weights="int8"),
    }
    for name, task, target in (("Copy and edit", edit, 1.8), ("Open prose", story, 0.95)):
        replies = contest.race(partial(generate, task), sides)
        plain = replies.pop("plain")
        for draft, drafted in replies.items():
            if [reply["tokens"] for reply in drafted] != [reply["tokens"] for reply in plain]:
                raise RuntimeError(f"{draft} changed the tokens")
            ours, theirs = list(map(decode_rate, drafted)), list(map(decode_rate, plain))
            yield Figure(f"{name}, {draft}", SPEED, ours, "no draft", theirs, target if "n-gram" in draft else None)


@comparison("135M")
def chat_turn(contest: Contest) -> Iterator[Figure]:
    """The first token of a turn of 20 tokens after 1,000 of history, with prefix reuse and without."""
    reusing = contest.lockstep(reuse=True)

    def milliseconds(side: Side, turn: int) -> float:
        [ids] = contest.passages(1020, 1, turn)
        if side is reusing:
            side.call("generate", [ids[:1000]], 1)
        return 1e3 * side.call("generate", [ids], 1)["total"]

    peers = {"no reuse": (contest.lockstep(), 10)}
    yield from contest.against("First token of a chat turn", "ms", milliseconds, reusing, peers)
