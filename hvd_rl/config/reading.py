"""Settings that say how a dataset's files are read."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hvd_rl.config.section import Section


def _as_names(value: Any) -> Any:
    """Returns a list of names. One name stands for a list of one, and a name that YAML read as a number is text."""
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) if type(item) is int else item for item in items]


Names = Annotated[list[str], BeforeValidator(_as_names)]


class ColumnSettings(Section):
    """Which column of a table, or array of an npz or HDF5 file, means what. Names match in any letter case."""

    episode: str | None = None
    """The column that groups rows into episodes. Default: `episode` or a synonym."""
    step: str | None = None
    """The column that numbers an episode's rows in steps of one. Default: `step` or a synonym."""
    time: str | None = None
    """The dates, times or numbers that order the rows in place of steps. Default: `timestamp` or the like."""
    action: str | Names | None = None
    """The action taken from the row's features; several columns form a Box. Default: `action` or a synonym."""
    allowed: str | None = None
    """A table's legal actions in each row, separated by `|`. Default: `allowed` or a synonym, if it lists actions."""
    propensity: str | None = None
    """The probability with which the behaviour policy took the row's action. Default: `propensity` or a synonym."""
    reward: str | None = None
    """The reward that followed the row's action. Default: `reward` or a synonym."""
    terminated: str | None = None
    """Whether the row's action ended the task. Default: `terminated`, `done` or a synonym."""
    truncated: str | None = None
    """Whether a time limit cut the episode after this row. Default: `truncated` or a synonym."""
    features: Names | None = None
    """The columns of the observation, in order. Default: all that have no other meaning."""
    ignore: Names = Field(default_factory=list)
    """Columns to leave out; in other formats, keys of the observation."""
    categorical: Names = Field(default_factory=list)
    """Features whose values are categories, exactly as written, even if they look like numbers."""
    next_prefix: str = Field("next_", min_length=1)
    """What the names of the successor's features start with."""
    next_features: Names | None = None
    """A table's successor columns, one for each of `features`. Default: found by name, or else by their values."""


class ReadingSettings(Section):
    """The keys under `dataset` that are also keyword arguments of `open_dataset`."""

    action_count: int | None = Field(None, ge=1, le=100_000)
    """How many actions there are. Default: what the env or the dataset states, else the range in the data."""
    action_start: int | None = Field(None, ge=-(2**30), le=2**30)
    """The lowest action, used with `action_count`. Default: what the dataset states, else 0."""
    action_labels: Names | None = None
    """A table's text actions, in order, including any that it never took. Default: those in it, sorted."""
    actions_normalized: bool = False
    """The log's Box actions are in [-1, 1], and stand for the whole range between the bounds."""
    clip_actions: bool = False
    """Clip the log's Box actions to the bounds, as the env did, instead of refusing those outside."""
    continuous_actions: bool = False
    """A table's action is a quantity even if it holds only whole numbers."""
    time_limit_steps: int | None = Field(None, ge=1, le=2**40)
    """The env's step limit, for logs that cannot tell a time limit from a termination."""
    splits: Names | None = None
    """The RLDS splits to read; `*` and `?` are wildcards. Default: all."""
    last_step: Literal["auto", "observation", "transition"] = "auto"
    """Whether an RLDS episode's last step holds only the final observation, or a real action and reward."""
    policy_id: str | None = None
    """The policy whose steps are read from a multi-agent RLlib log."""
    columns: ColumnSettings = ColumnSettings()
    """The meaning of a table's columns."""
    one_step: bool | None = None
    """Each row of a table is a whole episode. Default: if all rows end one, or it has propensities and no episodes."""
    episodes_span_files: bool | None = None
    """Whether an episode id in several tables names one episode. Default: if its steps, times or flags agree."""
    break_at_gaps: bool = True
    """Pair no rows across a skipped period, in a table whose times are otherwise evenly spaced."""
    drop_incomplete_rows: bool = False
    """Drop and count a table's rows that lack any value. Otherwise the network is told of missing features."""
    sheet: str | None = Field(None, coerce_numbers_to_str=True)
    """The sheet of a workbook. Default: the one whose header has the table's columns."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text table. Default: the one that its numbers show."""
    encoding: str | None = None
    """The encoding of a text table. Default: by its byte-order mark, else UTF-8, else Windows-1252."""
    time_format: str | None = None
    """The `strptime` format of the time column, such as `%d/%m/%Y %H:%M`. Default: detected."""
