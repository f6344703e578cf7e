"""Makes the initial weights of new layers follow from a seed alone, whatever other threads do meanwhile."""

import contextlib
import random
import threading
from collections.abc import Iterator

from hvd_rl.networks.keras_internals import default_seeds_from

_lock = threading.RLock()


class _SeedsOfOneThread:
    """Serves Keras as the `random` module: seeded on the thread that made it, and as usual on all others."""

    def __init__(self, seed: int) -> None:
        self._thread = threading.current_thread()
        self._generator = random.Random(seed)

    def randint(self, low: int, high: int) -> int:
        draw = self._generator.randint if threading.current_thread() is self._thread else random.randint
        return draw(low, high)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the initialisers that this thread creates.

    Keras would seed them from Python's global generator, which any thread may draw from. That one is seeded too, for a
    user's code, and then put back as it was.
    """
    with _lock, default_seeds_from(_SeedsOfOneThread(seed)):
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
