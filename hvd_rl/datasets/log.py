"""What a format's reader returns. `opening` checks its episodes and joins several logs into a dataset."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd_rl.datasets.notes import Notes
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec


class LogPart(NamedTuple):
    place: str  # starts every message about this part
    read: Callable[[Notes], Iterator[Episode]]  # arrays may still be in the file's own dtypes


@dataclass
class Log:
    format: str
    files: Sequence[Path]  # everything that the episodes depend on
    observation_spec: ObservationSpec
    action_spec: ActionSpec | None
    parts: Sequence[LogPart]
    notes: Notes = field(default_factory=Notes)  # from opening
    frame_stack: int | None = None
    masked: bool = False
