"""When to call the policy: once all actors have answered, or for those that have. It changes no result."""

import math

_QUICK_SECONDS = 0.01
_MEMORY = 256  # answers, roughly, that the mean is over
_SHORTEST_WAIT = 0.001  # poll counts in milliseconds


class Batching:
    """Quick envs go in lockstep, with one call for all. Slow ones, which may be uneven, advance on their own."""

    def __init__(self, *, known_quick: bool) -> None:
        self._known_quick = known_quick
        self._answers, self._answer_seconds = 0, 0.0
        self._call_seconds = 0.0

    def answered(self, seconds: float) -> None:
        self._answers += 1
        self._answer_seconds += (seconds - self._answer_seconds) / min(self._answers, _MEMORY)

    def called(self, seconds: float) -> None:
        """Follows a longer call only slowly, since the first one compiles."""
        self._call_seconds = min(seconds, 1.1 * self._call_seconds + 1e-4)

    @property
    def patience(self) -> float:
        """How long an actor that has answered waits for the others."""
        if self._known_quick or self._answer_seconds < max(_QUICK_SECONDS, 2 * self._call_seconds):
            return math.inf
        # A call costs the same however few envs it serves, so a costly one must not run all the time.
        return 2 * self._call_seconds if self._call_seconds > _SHORTEST_WAIT else 0
