"""Writes a TensorFlow profile of a few rounds, once compiling is over."""

import contextlib
from pathlib import Path

import tensorflow as tf

_SKIPPED_ROUNDS = 2
_PROFILED_ROUNDS = 3


class Profiler(contextlib.ExitStack):
    """Writes the profile into `folder`, or does nothing if that is None. Leaving its block ends a profile early."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._learning_rounds = 0

    def after_round(self, updates: int) -> None:
        """Starts or ends the profile when it is due. Rounds before the run's first update do not count."""
        if updates > 0:
            self._learning_rounds += 1
        if self._folder and self._learning_rounds == _SKIPPED_ROUNDS:
            self.enter_context(tf.profiler.experimental.Profile(str(self._folder)))
        if self._learning_rounds == _SKIPPED_ROUNDS + _PROFILED_ROUNDS:
            self.close()
