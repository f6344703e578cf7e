"""The base class of samplers, which say how much a replay buffer keeps and when and how batches are drawn from it."""

import abc
import math
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hvd_rl.config.settings import Config
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.priorities import Priorities
from hvd_rl.specs.rows import Rows

_DEFAULT_MAX_SEQUENCE_STEPS = 32
_DEFAULT_MIN_SEQUENCES = 4  # in a batch


def sequence_steps(config: Config, *multiples: int) -> int:
    """Returns `agent.sequence_steps`, or else its default.

    The default is the longest length, up to 32, that divides the batch into 4 or more sequences and also divides
    each of `multiples`.
    """
    if config.agent.sequence_steps:
        return config.agent.sequence_steps
    batch_size = config.train.batch_size
    common_divisor = math.gcd(batch_size, *multiples)
    longest = max(1, min(_DEFAULT_MAX_SEQUENCE_STEPS, batch_size // _DEFAULT_MIN_SEQUENCES))
    return max(steps for steps in range(1, longest + 1) if common_divisor % steps == 0)


class Cadence(NamedTuple):
    """How updates are paced against env steps."""

    updates_per_step: Fraction
    warmup_steps: int = 0  # before the first update
    length_multiple: int = 1  # a run's env steps are rounded up to a multiple of this
    round_multiple: int = 1  # a round's env steps have to be a multiple of this


class LostStepsPlan(NamedTuple):
    """What a resumed job does about steps that it could not read back."""

    warning: str
    skips_round: bool = False  # the updates of the round that it resumes in are not made
    pause_steps: int = 0  # env steps without updates, while the buffer refills


class Sampler(abc.ABC):
    """Draws this rank's part of each batch from this rank's replay buffer."""

    batch: ClassVar[Any]  # the NamedTuple class that a loss gets
    name: ClassVar[str]  # what messages call its buffer
    size_key: ClassVar[str]  # the config key that sizes its buffer
    # Whether input statistics keep following the data. Values that are learned from old steps need a fixed scale.
    rescales_inputs: ClassVar[bool] = False
    on_policy: ClassVar[bool] = False  # whether it needs the steps of a recent policy

    buffer: ReplayBuffer
    samples: range  # this rank's places in the job's batch
    batch_size: int  # the samples in the job's batch
    priorities: Priorities | None = None

    @staticmethod
    def sample_steps(config: Config) -> int:
        """Returns how many steps of `train.batch_size` make one sample."""
        return 1

    @staticmethod
    @abc.abstractmethod
    def cadence(config: Config) -> Cadence:
        """Returns how updates are paced against env steps."""

    @staticmethod
    @abc.abstractmethod
    def capacities(config: Config, frame_stack: int) -> list[int]:
        """Returns how many rows are kept for each of the job's envs."""

    @abc.abstractmethod
    def draw(self, updates: range) -> Transitions | None:
        """Returns the samples of these updates as [update, sample, ...], or None if the job has none to draw.

        The column `weight` is each sample's weight in the job's loss. This is a collective.
        """

    @abc.abstractmethod
    def plan_for_lost_steps(self, saved: int, held: int, complete: bool) -> LostStepsPlan | None:
        """Returns what a resumed job has to do about lost steps, or None if it need do nothing.

        The checkpoint counted `saved` transitions, and the job holds `held`. `complete` says whether the
        checkpoint's newest rows were all written.
        """

    def add(self, streams: np.ndarray, rows: Rows) -> None:
        """Appends rows to the buffer, sorted by stream and then by time."""
        slots = self.buffer.append(streams, rows)
        if self.priorities:
            self.priorities.admit(slots)

    def update_priorities(self, errors: np.ndarray, whole: bool = True) -> None:  # noqa: B027 (optional)
        """Takes the errors, [update, sample], of the updates that ran. A stop may leave the round less than `whole`."""
