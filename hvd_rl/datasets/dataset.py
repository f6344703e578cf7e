"""An opened dataset: what it holds, and its episodes in parts that ranks can share out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvd_rl.datasets.schema.evidence import SchemaReport
from hvd_rl.datasets.table_rows import TableRows
from hvd_rl.datasets.values import MASK_KEY
from hvd_rl.errors import InputError
from hvd_rl.specs.episodes import Episode, EpisodeBlock, Transition
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec


@dataclass(frozen=True)
class Part:
    """What can be read without the rest: an episode, many short ones, or a file that cannot seek."""

    blocks: Callable[[], Iterator[EpisodeBlock]]  # none is empty
    groups: int = 1  # the episodes of a group stay on one rank, while there are groups enough

    def __call__(self) -> Iterator[Episode]:
        return (episode for block in self.blocks() for episode in block)


@dataclass
class Dataset:
    """What `open_dataset` returns. Its episodes are read and checked only when they are asked for."""

    format: str
    observation_spec: ObservationSpec
    action_spec: ActionSpec | None  # None when neither the files nor the settings state the actions
    parts: Sequence[Part] = field(repr=False)  # in the log's order, the same on every host
    fingerprint: str  # changes with the data and the reading settings, not with the files' place or dates
    warnings: list[str]  # grows while parts are read
    frame_stack: int | None = None  # how many frames the logging agent saw at once, where that is known
    masked: bool = False  # every episode has `masks`
    # Rows that gave no transition, by reason. A part counts once, when it is first read to its end.
    dropped: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)  # a table's rows without a value, by feature
    name: str = "the dataset"  # what the user asked for, for messages
    files: Sequence[Path] = field(default=(), repr=False)
    # Computes the fingerprint again, with another digest of each large file.
    fingerprint_with: Callable[[Callable[[Path], bytes]], str] | None = field(default=None, repr=False)
    actions_normalized: bool | None = None  # the episodes hold [-1, 1] for a Box's range; None if unsaid
    allowed_column: str = ""  # the column of a table that `masks` come from
    row_order: dict[str, str | int] = field(default_factory=dict, repr=False)  # as in a TaskSpec
    # How its tables and flat arrays were understood. Logs that were read alike share one.
    schemas: list[SchemaReport] = field(default_factory=list, repr=False)
    table: TableRows | None = field(
        default=None, repr=False
    )  # if all of it is one table, in any number of files

    @property
    def continuous(self) -> bool:
        """Whether the actions are a Box's. A bound that the dataset does not state is infinite."""
        return bool(self.action_spec and self.action_spec.low)

    @property
    def box(self) -> ActionSpec | None:
        """The continuous elements of the actions, which come last in each."""
        return self.action_spec.box if self.action_spec else None

    @property
    def mask_field(self) -> Field | None:
        """The key of the observation that lists the legal actions, as an env's may."""
        fields = () if self.continuous else self.observation_spec.fields
        return next((field for field in fields if field.path == (MASK_KEY,)), None)

    def episodes(self) -> Iterator[Episode]:
        """Yields every episode, one at a time, in the log's order."""
        return (episode for block in self.blocks() for episode in block)

    def blocks(self) -> Iterator[EpisodeBlock]:
        """Yields every episode, many at a time. Raises `InputError` at the end if there was none."""
        return (block for _, block in self.blocks_by_part())

    def blocks_by_part(self) -> Iterator[tuple[int, EpisodeBlock]]:
        """Yields what `blocks` does, each with the index of its part."""
        empty = True
        for index, part in enumerate(self.parts):
            for block in part.blocks():
                empty = False
                yield index, block
        if empty:
            reasons = "".join(f" Dropped {count:,}: {reason}." for reason, count in self.dropped.items())
            raise InputError(f"{self.name}: holds no transitions.{reasons}")

    def _each_action(self, episode: Episode) -> list[Any]:
        spec = self.action_spec
        if spec and spec.parts:
            return spec.each_env_value(spec.stored_values(episode.actions))
        return list(episode.actions) if spec and not spec.discrete else episode.actions.tolist()

    def transitions(self) -> Iterator[Transition]:
        """Yields every step, with frames as stored and actions as the log names them."""
        labels = self.action_spec.labels if self.action_spec else ()
        nest = self.observation_spec.nest
        for episode in self.episodes():
            actions = self._each_action(episode)
            rewards = episode.rewards.tolist()
            for step in range(episode.lead, len(actions)):
                last = step == len(actions) - 1
                yield Transition(
                    episode.id,
                    nest([leaf[step] for leaf in episode.observations]),
                    labels[actions[step]] if labels else actions[step],
                    rewards[step],
                    nest([leaf[step + 1] for leaf in episode.observations]),
                    last and episode.terminated,
                    last and episode.truncated,
                )
