"""Writes a TensorFlow profile of a few rounds, once compiling is over."""

import contextlib
from pathlib import Path

import tensorflow as tf

_SKIPPED_ROUNDS = 2
_PROFILED_ROUNDS = 3


class Profiler(contextlib.ExitStack):
    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder, self._rounds = folder, 0

    def after_round(self, updates: int) -> None:
        self._rounds += updates > 0
        if self._folder and self._rounds == _SKIPPED_ROUNDS:
            self.enter_context(tf.profiler.experimental.Profile(str(self._folder)))
        if self._rounds == _SKIPPED_ROUNDS + _PROFILED_ROUNDS:
            self.close()
