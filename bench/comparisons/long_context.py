"""Long sequences, where attention and the KV cache take the time."""

from collections.abc import Iterator

from bench.contest import SPEED, Contest, comparison, share
from bench.costs import attention_products, step_bytes
from bench.material import HEADLINE
from bench.peers.ours import Lockstep
from bench.quality import Judge
from bench.sides import Side
from bench.turns import Figure, take_turns

LONG, NEW = 8000, 24
MOST_KL = 0.003


@comparison("8B-shape", rounds=3)
def attention(contest: Contest) -> Iterator[Figure]:
    """One layer's attention op over a prompt of 8,000 tokens, beside the float32 peak."""

    def prompts_a_second(side: Side, turn: int) -> float:
        return 1 / side.call("prefill", LONG if turn else 512)

    turn = contest.with_limit("float32", prompts_a_second, contest.side("attention.AttentionOp"))
    rounds, cost = take_turns({"op": turn}, contest.rounds)["op"], attention_products(contest.model, LONG)
    yield share(f"Products in the attention op, prefill of {LONG:,}", "float32", rounds, cost, 0.6)


@comparison(HEADLINE)
def cache(contest: Contest) -> Iterator[Figure]:
    """Decoding at 8,000 tokens in int4 with an int8 cache, beside the fp16 cache and the read rate."""
    speed, options = contest.decode_speed_after(LONG, NEW), {"reuse": True, "max_batch": 1, "max_seq_len": LONG + 128}
    sides = {dtype: contest.lockstep("int4", cache_dtype=dtype, **options) for dtype in ("int8", "fp16")}
    turns = {dtype: contest.with_limit("read", speed, side) for dtype, side in sides.items()}
    results = take_turns(turns, contest.rounds)
    ours, theirs = ([rate for rate, _ in results[dtype]] for dtype in sides)
    yield Figure(f"Decode at {LONG:,} tokens, int4, int8 cache", SPEED, ours, "fp16 cache", theirs, 1.25)
    for dtype, side in sides.items():
        size = step_bytes(contest.model, side.call("stats"), LONG + NEW / 2)
        yield share(f"Read in decoding at {LONG:,} tokens, int4, {dtype} cache", "read", results[dtype], size, None)


@comparison(HEADLINE)
def cache_quality(contest: Contest) -> Iterator[Figure]:
    """The KL divergence that an int8 cache adds to exact weights."""
    peer = Lockstep(contest.model, contest.threads, reuse=True, compile=contest.compile, cache_dtype="int8")
    with peer.engine as engine:
        kl = Judge(contest.model).engine(engine)
    contest.ran_in_process(Lockstep)
    yield Figure("Mean KL, exact, int8 cache", "nats", [kl], "the most allowed", [MOST_KL], at_most=1)


@comparison("135M")
def context(contest: Contest) -> Iterator[Figure]:
    """Batch 1 with int8 after 2,000 tokens, beside llama.cpp Q8_0."""
    speed = contest.decode_speed_after(2000, 48)
    peer = contest.llama_cpp("Q8_0", "decode at 2,000", speed, capacity=2048, reuse=True)
    ours, peers = contest.lockstep("int8", reuse=True), {"llama.cpp Q8_0": (peer, 1.3)}
    yield from contest.against("Decode at 2,000 tokens, int8", SPEED, speed, ours, peers)
