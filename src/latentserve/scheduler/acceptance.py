"""How many drafts are worth verifying for one sequence."""

# What one more draft adds to a step, as a share of a plain one: mostly the experts that only its token reads.
DRAFT_COST = 0.45
# Each step forgets this much of the record, so a sequence that has backed off tries again every twenty steps or so.
FORGETTING = 0.05
HOPED_RATE, HOPE_WEIGHT = 0.75, 1.0  # what is assumed without a record, and how many drafts it counts for


class Acceptance:
    """Counts, not times, so that a run repeats exactly."""

    def __init__(self) -> None:
        self._accepted = self._judged = 0.0

    def record(self, drafts: int, accepted: int) -> None:
        """Call at every step, even without drafts. Those after the first rejected one were never judged."""
        self._accepted = self._accepted * (1 - FORGETTING) + accepted
        self._judged = self._judged * (1 - FORGETTING) + min(accepted + 1, drafts)

    def worthwhile(self, most: int) -> int:
        """The number of drafts that yields the most tokens for the cost."""
        rate = (self._accepted + HOPED_RATE * HOPE_WEIGHT) / (self._judged + HOPE_WEIGHT)
        tokens = 1.0
        for drafts in range(most):
            gain = rate ** (drafts + 1)
            if gain / DRAFT_COST <= tokens / (1 + drafts * DRAFT_COST):
                return drafts
            tokens += gain
        return most
