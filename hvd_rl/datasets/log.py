"""What a format's reader returns. `opening` checks its episodes and joins several logs into a dataset."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.edge_rows import EdgeRows
from hvd_rl.datasets.schema.clues.late_flags import FlaggedRows
from hvd_rl.datasets.schema.evidence import SchemaReport
from hvd_rl.datasets.table_rows import TableRows
from hvd_rl.specs.episodes import Episode, EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec


class LogPart(NamedTuple):
    """What is read at once. Ranks share out its groups: logged episodes, or all of a file that cannot seek."""

    place: str  # starts every message about this part
    read: Callable[[Notes], Iterable[Episode | EpisodeBlock]]  # arrays may still be in the file's own dtypes
    groups: int = 1
    group_place: Callable[[int], str] | None = None  # a more exact place, for a message about one group


@dataclass
class Log:
    """One source of episodes, in one format, whose values have not been checked yet."""

    format: str
    files: Sequence[Path]  # everything that the episodes depend on
    observation_spec: ObservationSpec
    action_spec: ActionSpec | None
    parts: Sequence[LogPart]
    notes: Notes = field(default_factory=Notes)  # from opening
    _: KW_ONLY
    frame_stack: int | None = None
    mask_width: int = 0  # above 0 if the episodes have masks
    masked_actions: ActionSpec | None = None  # what the masks' elements stand for, if not 0, 1 and so on
    allowed_column: str = ""  # the column of a table that the masks come from
    row_order: dict[str, str | int] = field(default_factory=dict)  # as in a TaskSpec
    actions_normalized: bool | None = None  # None where the log does not say
    schema: SchemaReport | None = None  # how a table or flat arrays were understood
    edges: EdgeRows | None = None  # of flat arrays whose layout is still open
    flagged_rows: FlaggedRows | None = None  # of flat arrays, whose other files may show more
    table: TableRows | None = None
    env: int = 0  # which of a vector env's envs it is, where one file holds several
