"""An opened dataset: what it holds, and its episodes in parts that ranks can share out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

# The smallest piece that can be read without the others: one episode if the format can seek, else a file.
Part = Callable[[], Iterator[Episode]]


@dataclass
class Dataset:
    format: str
    observation_spec: ObservationSpec
    action_spec: ActionSpec | None  # None when neither the files nor the settings state the actions
    parts: Sequence[Part]  # in the log's order, the same on every host
    fingerprint: str  # changes with the data and the reading settings, not with the files' place or dates
    warnings: list[str]  # grows while parts are read
    frame_stack: int | None = None  # how many frames the logging agent saw at once, where that is known
    masked: bool = False  # every episode has `masks`
