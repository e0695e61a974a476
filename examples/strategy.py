"""A strategy of your own: branch on the first token, finish each branch greedily, and keep the surest."""

from dataclasses import dataclass

from lockstep import Candidate, Engine, SamplingParams, StrategyStep


@dataclass
class BranchFirst:
    width: int

    def advance(self, step: StrategyStep) -> list[Candidate]:
        if step.running[0].token_ids:
            grown = [step.extend(row, token) for row, token in enumerate(step.logits.argmax(dim=1))]
        else:
            grown = [step.extend(0, token) for token in step.logits[0].topk(self.width).indices]
        return sorted([*step.finished, *grown], key=lambda candidate: -candidate.score / len(candidate.token_ids))


with Engine.load("openai-community/gpt2") as engine:
    params = SamplingParams(max_tokens=8, temperature=0)
    greedy = engine.generate("The sea is", params)
    branched = engine.generate("The sea is", params, strategy=BranchFirst(width=4))

for out in (greedy, branched):
    print(f"{sum(out.logprobs):.2f} {out.text!r}")
