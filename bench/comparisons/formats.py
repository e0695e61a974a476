"""Quantised weights: what each format loses, and GGUF files beside llama.cpp."""

from collections.abc import Iterator

from bench.calibrated import calibrated
from bench.contest import SPEED, Contest, comparison
from bench.material import HEADLINE, folder
from bench.peers.ours import Lockstep
from bench.quality import Judge
from bench.turns import Figure

# Each is a format of ours, one of llama.cpp's, and the most KL and bytes that we may have of its.
QUALITY_TARGETS = [
    ("int8", "Q8_0", 0.5, 1),
    ("int6", "Q8_0", None, None),
    ("int6, calibrated", "Q8_0", 1.4, 0.82),
    ("int4", "Q4_0", 0.8, 1),
    ("int4, calibrated", "Q4_0", 0.35, 1),
]
LARGE_TARGETS = [("int6, calibrated", "Q8_0", 1.4, 0.78), ("int4, calibrated", "Q4_K_S", 0.5, 1)]
# llama.cpp's file types, each with the format of ours that is nearest in size.
FILE_TYPES = {
    "F16": "exact", "Q8_0": "int8", "Q6_K": "int6", "Q5_K_M": "int6", "Q4_K_M": "int4", "Q4_K_S": "int4",
    "Q4_0": "int4", "IQ4_NL": "int4", "IQ4_XS": "int4",
}  # fmt: skip


@comparison(HEADLINE, "135M", "360M", by_name=True)
def quality(contest: Contest) -> Iterator[Figure]:
    """The KL divergence and the size of each format, with and without calibration, beside llama.cpp's."""
    judge, targets = _judge(contest), QUALITY_TARGETS + LARGE_TARGETS * (contest.model == HEADLINE)
    for (name, theirs), (most_kl, most_bytes) in {target[:2]: target[2:] for target in targets}.items():
        ours, peer, beside = (
            judge.lockstep(*_source(contest.model, name)),
            judge.llama_cpp(theirs),
            f"llama.cpp {theirs}",
        )
        yield Figure(f"Mean KL, {name}", "nats", [ours.kl], beside, [peer.kl], at_most=most_kl)
        if most_bytes:
            yield Figure(f"Weights, {name}", "bytes", [ours.bytes], beside, [peer.bytes], at_most=most_bytes)
    for weights in ("int6", "int4") * (contest.model == HEADLINE):
        yield Figure(
            f"Calibrating, {weights}", "s", [calibrated(contest.model, weights).seconds], "20 minutes", [1200], 1
        )


@comparison(HEADLINE, by_name=True)
def frontier(contest: Contest) -> Iterator[Figure]:
    """Speed and KL divergence for every format of both engines, all in the same rounds. It is drawn as one plot."""
    judge, speed = _judge(contest), contest.decode_speed(new=24)
    errors = {name: judge.llama_cpp(name).kl for name in FILE_TYPES}
    own = [*dict.fromkeys(FILE_TYPES.values()), "int6, calibrated", "int4, calibrated"]
    errors |= {name: judge.lockstep(*_source(contest.model, name)).kl for name in own}
    sides = {name: contest.llama_cpp(name) for name in FILE_TYPES}
    speeds = contest.race(speed, sides | {name: contest.shared(name) for name in set(FILE_TYPES.values())})
    for theirs, weights in FILE_TYPES.items():
        for name in (name for name in own if name.startswith(weights)):  # Calibration changes only the codes.
            yield Figure(name, SPEED, speeds[weights], theirs, speeds[theirs])
            yield Figure(name, "nats", [errors[name]], theirs, [errors[theirs]])


@comparison(HEADLINE, by_name=True)
def gguf(contest: Contest) -> Iterator[Figure]:
    """Batch 1 on llama.cpp's own files, beside llama.cpp."""
    from bench.peers.gguf_files import gguf_file

    speed = contest.decode_speed(new=24)
    for name in FILE_TYPES:
        file = str(gguf_file(contest.model, name))
        with contest.llama_cpp(name) as peer, contest.lockstep(model=file) as ours:
            peers = {f"llama.cpp {name}": (peer, 1.2)}
            yield from contest.against(f"Decode, {name} file", SPEED, speed, ours, peers)


def _judge(contest: Contest) -> Judge:
    from bench.peers.llamacpp import LlamaCpp

    contest.ran_in_process(Lockstep, LlamaCpp)
    judge = Judge(contest.model)
    judge.check_conversion()
    return judge


def _source(model: str, name: str) -> tuple:
    """The folder and the `weights` for a name such as "int4, calibrated"."""
    weights, _, is_calibrated = name.partition(", ")
    return calibrated(model, weights).folder if is_calibrated else folder(model), weights
