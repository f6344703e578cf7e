"""What was concluded about a log, and on what evidence. All of it is plain data, for rules and for `inspect`."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Generic, TypeVar


class Basis(StrEnum):
    """The kinds of evidence, from the surest to the weakest."""

    SETTING = auto()  # the user said so
    POLICY = auto()  # a trained policy has these features
    LAYOUT = auto()  # the file's format fixes it
    USUAL_NAME = auto()
    VALUES = auto()  # the cells show it
    LEFT_OVER = auto()  # no other rule took the column
    ASSUMED = auto()  # nothing in the log settles it


@dataclass(frozen=True)
class Evidence:
    """Why something was concluded."""

    basis: Basis
    detail: str  # the setting's key, the usual name that matched, or else a reason in words

    @classmethod
    def of_setting(cls, key: str) -> "Evidence":
        """Returns the evidence of a key under `dataset`, such as `columns.reward`."""
        return cls(Basis.SETTING, f"dataset.{key}")

    def __str__(self) -> str:
        match self.basis:
            case Basis.SETTING:
                return f"set by {self.detail}"
            case Basis.USUAL_NAME:
                return f"matches the usual name `{self.detail}`"
            case Basis.VALUES:
                return f"found by the values: {self.detail}"
            case Basis.LEFT_OVER:
                return f"left over: {self.detail}"
            case Basis.ASSUMED:
                return f"assumed: {self.detail}"
            case _:
                return self.detail

    def to_json(self) -> dict[str, str]:
        return {"basis": self.basis.value, "detail": self.detail}


class Role(StrEnum):
    """What a column, or an array, is used for."""

    EPISODE = auto()
    STEP = auto()
    TIME = auto()
    CLOCK = auto()  # the time of day, beside a date
    FEATURE = auto()  # a part of the observation
    NEXT_FEATURE = auto()  # a feature's successor: its value after the action
    ACTION = auto()
    ALLOWED = auto()  # the legal actions
    NEXT_ALLOWED = auto()
    PROPENSITY = auto()  # the behaviour policy's probability of the action
    REWARD = auto()
    COST = auto()  # a reward with the opposite sign
    TERMINATED = auto()
    CONTINUES = auto()  # 0 where the task ended, as a discount is
    TRUNCATED = auto()
    DONE = auto()  # an end of either kind
    EPISODE_START = auto()
    STEP_TYPE = auto()  # 0 in an episode's first row, 2 in its last, and 1 between
    NEXT_STEP_TYPE = auto()
    UNUSED = auto()


class Grouping(StrEnum):
    """What tells which rows form an episode."""

    EPISODE_COLUMN = auto()
    FLAGS = auto()  # an episode runs up to the next flag
    RESTARTS = auto()  # an episode begins where the steps or the times start again
    ONE_STEP = auto()  # every row is an episode
    STORED = auto()  # the file lists its episodes
    UNMARKED = auto()  # nothing does, so each row is taken to follow the one before


class Ordering(StrEnum):
    """What puts an episode's rows in order."""

    STEP_COLUMN = auto()
    TIME_COLUMN = auto()
    FILE_ORDER = auto()


class Ending(StrEnum):
    """What tells a termination from a time limit."""

    SEPARATE_FLAGS = auto()
    TERMINATED_ONLY = auto()  # there is a flag for terminations, and no mark of time limits
    TRUNCATED_ONLY = auto()  # there is a flag for time limits, and none for terminations
    ONE_FLAG = auto()  # one mark stands for both, and counts as a termination
    TIME_LIMIT = auto()  # an end at dataset.time_limit_steps is a truncation
    ONE_STEP = auto()  # every row terminates
    ALL_TERMINATED = auto()  # no flag is needed, since every end is a termination
    NO_FLAGS = auto()  # no step terminates


class Layout(StrEnum):
    """What a row holds beside its observation. In all but the first, an episode has one row more than steps."""

    STEP = auto()  # the action taken from it, and the reward that followed
    PREVIOUS_ACTION = auto()  # the action and the reward that led to it
    PREVIOUS_REWARD = auto()  # the reward that led to it, and the action taken from it
    FINAL_OBSERVATION = auto()  # as in a step, but the last row's action and reward are fillers


class FileJoin(StrEnum):
    """Whether an episode may have rows in several files."""

    JOINED = auto()
    APART = auto()


Answer = TypeVar("Answer", Grouping, Ordering, Ending, Layout, FileJoin)


@dataclass(frozen=True)
class Finding(Generic[Answer]):
    """The answer to one question about a log's rows."""

    answer: Answer
    evidence: Evidence
    columns: tuple[str, ...] = ()  # those that the answer uses

    def to_json(self) -> dict[str, Any]:
        return {
            "answer": self.answer.value,
            "columns": list(self.columns),
            "evidence": self.evidence.to_json(),
        }


@dataclass(frozen=True)
class ColumnRole:
    """The role of one column, or of one array."""

    name: str
    role: Role
    evidence: Evidence

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "role": self.role.value, "evidence": self.evidence.to_json()}


@dataclass(frozen=True)
class SchemaReport:
    """A schema without its arrays: what a dataset keeps of it, and `hvd-rl inspect` shows."""

    columns: tuple[ColumnRole, ...]  # in the file's order
    episodes: Finding[Grouping]
    order: Finding[Ordering]
    ends: Finding[Ending]
    files: Finding[FileJoin] | None = None  # only for a table in several files
    layout: Finding[Layout] | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [column.to_json() for column in self.columns],
            "episodes": self.episodes.to_json(),
            "order": self.order.to_json(),
            "ends": self.ends.to_json(),
            "layout": self.layout.to_json() if self.layout else None,
            "files": self.files.to_json() if self.files else None,
        }
