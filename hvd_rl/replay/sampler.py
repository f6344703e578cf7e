"""A way of learning from the store: what is kept, how often it is learned from, and how batches are drawn."""

import abc
import math
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hvd_rl.config.settings import Config
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.priorities import Priorities
from hvd_rl.specs.rows import Rows

_USUAL_SEQUENCE_STEPS, _USUAL_LEAST_SEQUENCES = 32, 4


def sequence_steps(config: Config, *multiples: int) -> int:
    """`agent.sequence_steps`. By default the most up to 32 that divide these counts, and a batch by 4 or more."""
    whole = math.gcd(config.train.batch_size, *multiples)
    most = max(1, min(_USUAL_SEQUENCE_STEPS, config.train.batch_size // _USUAL_LEAST_SEQUENCES))
    fitting = (steps for steps in range(most, 0, -1) if whole % steps == 0)
    return config.agent.sequence_steps or next(fitting)


class Cadence(NamedTuple):
    updates_per_step: Fraction
    warmup_steps: int = 0
    length_multiple: int = 1  # a run is rounded up to this
    round_multiple: int = 1  # a round has to be a multiple of this


class Setback(NamedTuple):
    """What a resumed job does about steps that it could not read back."""

    warning: str
    skips_round: bool = False
    pause_steps: int = 0


class Sampler(abc.ABC):
    batch: ClassVar[Any]  # the NamedTuple that a loss gets
    name: ClassVar[str]  # of its store, for messages
    size_key: ClassVar[str]  # the setting that sizes it
    # Whether input statistics follow all the data. Values that are learned from old steps need one scale.
    rescales_inputs: ClassVar[bool] = False
    on_policy: ClassVar[bool] = False  # it needs steps of a recent policy

    buffer: ReplayBuffer
    samples: range  # this rank's places in the job's batch
    batch_size: int  # in samples
    priorities: Priorities | None = None

    @staticmethod
    def sample_steps(config: Config) -> int:
        """The steps of `train.batch_size` that make one sample."""
        return 1

    @staticmethod
    @abc.abstractmethod
    def cadence(config: Config) -> Cadence: ...

    @staticmethod
    @abc.abstractmethod
    def capacities(config: Config, frame_stack: int) -> list[int]:
        """Rows in the ring of each of the job's envs."""

    @abc.abstractmethod
    def draw(self, updates: range) -> Transitions | None:
        """Arrays of [update, sample], with each sample's `weight`; None if there are none. A collective."""

    @abc.abstractmethod
    def setback(self, saved: int, held: int, complete: bool) -> Setback | None:
        """A checkpoint had `saved` transitions, and the job holds `held`. Its newest may not be `complete`."""

    def add(self, streams: np.ndarray, rows: Rows) -> None:
        slots = self.buffer.append(streams, rows)
        if self.priorities:
            self.priorities.admit(slots)

    def learned(self, errors: np.ndarray, whole: bool = True) -> None:  # noqa: B027 (optional)
        """The priorities from the updates that ran, which after a stop are not the `whole` round."""
