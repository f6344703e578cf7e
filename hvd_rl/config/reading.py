"""Settings that say what a log's columns and rows mean."""

from typing import Literal

from pydantic import Field

from hvd_rl.config.file_settings import FileSettings, Names
from hvd_rl.config.section import Section


class ColumnSettings(Section):
    """Which column of a table, or array of an npz or HDF5 file, means what. Names match in any letter case."""

    episode: str | None = None
    """The column that groups rows into episodes. Default: `episode` or a synonym."""
    step: str | None = None
    """The column that numbers an episode's rows in steps of one. Default: `step` or a synonym."""
    time: str | None = None
    """The dates, times or numbers that order the rows in place of steps. Default: `timestamp` or the like."""
    action: str | Names | None = None
    """The action taken from the row's features; it may be several columns. Default: `action` or a synonym."""
    allowed: str | None = None
    """Each row's legal actions: flags, or names separated by `|`. Default: `allowed` or a synonym."""
    propensity: str | None = None
    """The probability with which the behaviour policy took the row's action. Default: `propensity` or a synonym."""
    reward: str | None = None
    """The reward that followed the row's action. Default: `reward` or a synonym."""
    cost: str | None = None
    """A cost in place of the reward. It is negated, since a policy seeks the highest reward."""
    terminated: str | None = None
    """Whether the row's action ended the task. Default: `terminated`, `done` or a synonym."""
    continues: str | None = None
    """The opposite of `terminated`: 0 where the task ended. Default: `discount` or `not_done`, if the values fit."""
    truncated: str | None = None
    """Whether a time limit cut the episode after this row. Default: `truncated` or a synonym."""
    features: Names | None = None
    """The columns of the observation, in order. Default: all that have no other meaning."""
    ignore: Names = Field(default_factory=list)
    """Columns to leave out; in other formats, keys of the observation."""
    known_before: Names = Field(default_factory=list)
    """A table's features that are known before the action, although their names or values suggest otherwise."""
    categorical: Names = Field(default_factory=list)
    """Features or action columns whose values are categories, exactly as written, even if they look like numbers."""
    next_prefix: str = Field("next_", min_length=1)
    """What the names of the successor's features start with."""
    next_features: Names | None = None
    """A table's successor columns, one for each of `features`. Default: found by name, or else by their values."""


class ReadingSettings(FileSettings):
    """The keys under `dataset` that are also keyword arguments of `open_dataset`."""

    action_labels: Names | None = None
    """The actions' texts or numbers, in order, including any never taken. Default: a table's texts, sorted."""
    continuous_actions: bool = False
    """The action is a quantity even if it holds only whole numbers."""
    time_limit_steps: int | None = Field(None, ge=1, le=2**40)
    """The env's step limit, for logs that cannot tell a time limit from a termination."""
    columns: ColumnSettings = ColumnSettings()
    """The meaning of a table's columns."""
    one_step: bool | None = None
    """Each row is a whole episode, as in a bandit's log. Default: what the rows show."""
    consecutive_rows: bool = False
    """Each row follows the one before unless a flag ends it, though the values suggest more episodes."""
    newest_first: bool = False
    """Each file of a table lists its newest rows first. That orders the rows which no step or time tells apart."""
    row_layout: Literal["step", "previous_action", "previous_reward", "final_observation"] | None = None
    """What a row holds beside its observation; see [rows](datasets.md#rows). Default: what the rows show."""
    flag_row: Literal["last", "first"] | None = None
    """Whether an end is flagged on its episode's last row, or the next one's first. Default: what the rows show."""
    episode_end: Literal["terminated", "truncated"] | None = None
    """What an episode's end is, where no flag tells the two kinds apart and it is not at `time_limit_steps`."""
    terminal_values: Names | None = None
    """The texts in a table's `columns.terminated` that end the task, such as `churned`. Default: it holds flags."""
    missing_reward: float | None = None
    """What a table's empty reward or cost stands for, such as 0."""
    missing_action: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    """What a table's empty action stands for, such as `wait`."""
    episodes_span_files: bool | None = None
    """Whether an episode id in several tables names one episode. Default: if its steps, times or flags agree."""
    break_at_gaps: bool = True
    """Pair no rows across a table's skipped step numbers, or a skipped period in evenly spaced times."""
    drop_incomplete_rows: bool = False
    """Drop and count a table's rows that lack any value. Otherwise the network is told of missing features."""
    strict: bool = True
    """Check a log's meaning against its values, and refuse it if in doubt. Off, it may be misread with a warning."""
