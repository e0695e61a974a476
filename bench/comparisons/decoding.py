"""Plain decoding, prefill and batches, beside the peers and the limits of the machine."""

from collections.abc import Iterator, Mapping
from functools import partial

from bench.contest import SPEED, Contest, comparison, share
from bench.costs import prefill_products, step_bytes
from bench.material import HEADLINE
from bench.sides import Side
from bench.turns import Figure, take_turns

Sides = Mapping[str, Side]

# Each group of our formats runs in the same rounds as these file types of llama.cpp's.
FILE_TYPES = {("exact",): ("F16",), ("int8", "int6"): ("Q8_0",), ("int4",): ("Q4_0", "Q4_K_S")}
CONTEXT, PREFILL, BATCH = 16, 256, 8
SMALLER_MICRO_BATCH = [{"micro_batch": 128}]


def race_decoding(contest: Contest, ours: Sides, peers: Sides, new: int, target: float | None) -> Iterator[Figure]:
    """Each of `ours` beside each peer, and as a share of the read rate, of which `target` is the least."""
    speed = contest.decode_speed(CONTEXT, new)
    turns = {name: contest.with_limit("read", speed, side) for name, side in ours.items()}
    results = take_turns(turns | {name: partial(speed, side) for name, side in peers.items()}, contest.rounds)
    for name, side in ours.items():
        for peer in peers:
            yield Figure(f"Decode, {name}", SPEED, [rate for rate, _ in results[name]], peer, results[peer])
        size = step_bytes(contest.model, side.call("stats"), CONTEXT + new / 2)
        yield share(f"Read in decoding, {name}", "read", results[name], size, target)


def race_prefill(contest: Contest, weights: str, peers: Sides, length: int = PREFILL) -> Iterator[Figure]:
    """Lockstep beside each peer, and as a share of the peak rate of its kind of products."""
    speed, ours, limit = contest.prefill_speed(length), contest.shared(weights), "int8"
    # Without VNNI the target for quantised weights is an earlier commit's speed, which `bench.regression` checks.
    target = 0.65 if ours.call("stats")["isa"] in ("avx512", "avx-vnni") else None
    if weights == "exact":
        limit, target = "float32", 0.75
    turns = {weights: contest.with_limit(limit, speed, ours)}
    results = take_turns(turns | {name: partial(speed, side) for name, side in peers.items()}, contest.rounds)
    for peer in peers:
        speeds = [rate for rate, _ in results[weights]]
        yield Figure(f"Prefill of {length}, {weights}", SPEED, speeds, peer, results[peer])
    cost, measure = prefill_products(contest.model, length) / length, f"Products in prefill of {length}, {weights}"
    yield share(measure, limit, results[weights], cost, target if contest.model == HEADLINE else None)


def llama_cpp_for_prefill(contest: Contest, *file_types: str, length: int = PREFILL) -> dict[str, Side]:
    speed, changes = contest.prefill_speed(length), SMALLER_MICRO_BATCH * (length > 128)
    return {f"llama.cpp {name}": contest.llama_cpp(name, f"prefill of {length}", speed, changes) for name in file_types}


def _close(peers: Sides) -> None:
    for side in peers.values():
        side.finish()


@comparison(HEADLINE, "135M")
def decode(contest: Contest) -> Iterator[Figure]:
    """Batch 1 in every format, beside llama.cpp and the read rate."""
    for formats, file_types in FILE_TYPES.items():
        peers = {f"llama.cpp {name}": contest.llama_cpp(name) for name in file_types}
        ours = {weights: contest.shared(weights) for weights in formats}
        yield from race_decoding(contest, ours, peers, 96 if contest.model == "135M" else 24, 0.9)
        _close(peers)


@comparison(HEADLINE, "135M", rounds=3)
def prefill(contest: Contest) -> Iterator[Figure]:
    """256 tokens in exact weights, int8 and int4, beside llama.cpp, transformers, CTranslate2 and the peak rates."""
    for (weights, *_), file_types in FILE_TYPES.items():
        peers = {}
        if weights == "exact":
            side = contest.fastest_transformers("prefill", contest.prefill_speed(64))
            peers[f"transformers {side.arguments['dtype']}"] = side
        elif weights == "int8":
            peers["CTranslate2 int8"] = contest.ctranslate2("int8", "prefill", contest.prefill_speed(PREFILL))
        peers = llama_cpp_for_prefill(contest, *file_types) | peers
        yield from race_prefill(contest, weights, peers)
        _close(peers)


@comparison(HEADLINE, "135M", rounds=3)
def batch(contest: Contest) -> Iterator[Figure]:
    """Eight requests at once in int8 and int4, beside llama.cpp and CTranslate2."""
    speed, trial = contest.throughput(BATCH, 4, 48 if contest.model == "135M" else 20), contest.throughput(BATCH, 2, 6)
    for weights, name in ("int8", "Q8_0"), ("int4", "Q4_0"):
        peers = {f"llama.cpp {name}": contest.llama_cpp(name, "batch", trial, [{"unified": True}], sequences=BATCH)}
        if weights == "int8":
            peers["CTranslate2 int8"] = contest.ctranslate2("int8", "batch", trial)
        beside = {name: (side, None) for name, side in peers.items()}
        yield from contest.against(f"Decode, batch {BATCH}, {weights}", SPEED, speed, contest.shared(weights), beside)
        _close(peers)


@comparison("8B-shape", rounds=3)
def large(contest: Contest) -> Iterator[Figure]:
    """Decoding and a short prefill in four bits, beside llama.cpp Q4_0 and the limits. Lockstep also runs that file."""
    from bench.peers.gguf_files import gguf_file

    with contest.llama_cpp("Q4_0") as peer, contest.lockstep(model=str(gguf_file(contest.model, "Q4_0"))) as on_file:
        ours = {"int4": contest.shared("int4"), "Q4_0 file": on_file}
        yield from race_decoding(contest, ours, {"llama.cpp Q4_0": peer}, 12, None)
    yield from race_prefill(contest, "int4", llama_cpp_for_prefill(contest, "Q4_0", length=64), 64)


@comparison("135M", rounds=3)
def mistral_rs(contest: Contest) -> Iterator[Figure]:
    """Decoding and prefill in int8 and int4, beside mistral.rs."""
    work = {"Decode": contest.decode_speed(CONTEXT, 32), "Prefill of 64": contest.prefill_speed(64)}
    for weights, types in ("int8", ["Q8_0"]), ("int4", ["Q4_0", "Q4K"]):
        with contest.mistral_rs(types, contest.decode_speed(4, 8)) as peer:
            for measure, speed in work.items():
                peers = {f"mistral.rs {peer.arguments['weights']}": (peer, None)}
                yield from contest.against(f"{measure}, {weights}", SPEED, speed, contest.shared(weights), peers)


@comparison("135M", by_name=True)
def pytorch(contest: Contest) -> Iterator[Figure]:
    """Batch 1 with exact weights, beside transformers in each of its modes."""
    peers = {}
    for dtype in ("float32", "bfloat16"):
        peers[f"transformers eager {dtype}"] = contest.transformers(dtype), 4
        peers[f"transformers compiled {dtype}"] = contest.transformers(dtype, compiled=True), 4
    for side, _ in peers.values():  # A static cache is sized by the first request, and a longer one compiles anew.
        side.call("generate", contest.passages(32), 32)
    yield from contest.against("Decode, exact", SPEED, contest.decode_speed(32, 32), contest.shared(), peers)
