"""Gives passes a price in place of their time, so that no draft depends on the clock."""

from lockstep.engine.drafting.policy import Policy


class Bill:
    """Makes an engine learn that a pass of `rows` takes `model(rows)` or `draft(rows)`, and adds those times up."""

    def __init__(self, monkeypatch, model, draft):
        self.prices, self.seconds, self.draft_passes = [model, draft], 0, []
        monkeypatch.setattr("lockstep.engine.startup.Policy", self._policy)

    def _policy(self, _):
        policy = Policy(draft_size=self.prices[1](1) / self.prices[0](1))
        for which, costs in enumerate((policy.costs, policy.draft_costs)):

            def note(rows, _, which=which, learn=costs.note):
                seconds = self.prices[which](rows)
                self.seconds += seconds
                self.draft_passes += [rows] * which
                learn(rows, seconds)

            costs.note = note
        return policy
