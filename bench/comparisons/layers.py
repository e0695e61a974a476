"""Models with other layers than attention and a dense MLP: a mixture of experts, and gated delta-net layers."""

from collections.abc import Iterator
from functools import partial

from bench.comparisons.decoding import PREFILL, llama_cpp_for_prefill, race_decoding, race_prefill
from bench.contest import SPEED, Contest, comparison
from bench.turns import Figure, take_turns

PEER = "llama.cpp Q8_0"
RECURRENT_OP = "cpu_delta_rule"


@comparison("granite-moe")
def experts(contest: Contest) -> Iterator[Figure]:
    """A mixture of experts in int8, beside llama.cpp Q8_0 and the limits."""
    with contest.llama_cpp("Q8_0") as peer:
        yield from race_decoding(contest, {"int8": contest.shared("int8")}, {PEER: peer}, 48, None)
    yield from race_prefill(contest, "int8", llama_cpp_for_prefill(contest, "Q8_0"))


@comparison("qwen3.5-shape", by_name=True)
def recurrent(contest: Contest) -> Iterator[Figure]:
    """Gated delta-net layers in int8, beside llama.cpp Q8_0, and the recurrent op's share of a decoding step."""
    if "linear_attention" not in contest.config.get("layer_types", ()):
        raise ValueError(f"{contest.model} has no gated delta-net layers")
    speed, ours = contest.decode_speed(), contest.shared("int8")
    sides = {"ours": partial(speed, ours), "peer": partial(speed, contest.llama_cpp("Q8_0"))}
    quiet_profiler = {"KINETO_LOG_LEVEL": "6"}
    with contest.lockstep("int8", compile="eager", environment=quiet_profiler) as eager:

        def op_milliseconds(turn: int) -> float:
            [[token]] = contest.passages(1, 1, turn)
            return 1e3 * eager.call("op_seconds", RECURRENT_OP, token, 32)

        results = take_turns(sides | {"op": op_milliseconds}, contest.rounds)
    yield Figure("Decode, int8", SPEED, results["ours"], PEER, results["peer"], 1.4)
    steps = [1e3 / rate for rate in results["ours"]]
    yield Figure("Recurrent op in decoding, int8", "ms/token", results["op"], "the whole step", steps, at_most=0.15)
    peers = {name: (side, 2) for name, side in llama_cpp_for_prefill(contest, "Q8_0").items()}
    yield from contest.against(f"Prefill of {PREFILL}, int8", SPEED, contest.prefill_speed(PREFILL), ours, peers)
