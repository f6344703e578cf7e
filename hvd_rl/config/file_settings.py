"""Settings that say how a dataset's files are parsed, and how their writer stored actions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hvd_rl.config.section import Section


def _as_names(value: Any) -> Any:
    """Returns a list of names. One name stands for a list of one, and a name that YAML read as a number is text."""
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) if type(item) in (int, float) else item for item in items]


Names = Annotated[list[str], BeforeValidator(_as_names)]


class FileSettings(Section):
    """The keys under `dataset` that are about a file's format, whatever its columns mean."""

    action_count: int | None = Field(None, ge=1, le=100_000)
    """How many actions there are. Default: what the env or the dataset states, else the range in the data."""
    action_start: int | None = Field(None, ge=-(2**30), le=2**30)
    """The lowest action, used with `action_count`. Default: what the dataset states, else 0."""
    actions_normalized: bool | None = None
    """Whether Box actions are logged in [-1, 1] for the whole range, or in the env's units. Default: what they show."""
    clip_actions: bool = False
    """Clip the log's Box actions to the bounds, as the env did, instead of refusing those outside."""
    splits: Names | None = None
    """The RLDS splits to read; `*` and `?` are wildcards. Default: all but those held out, such as `test`."""
    last_step: Literal["auto", "observation", "transition"] = "auto"
    """Whether an RLDS episode's last step holds only the final observation, or a real action and reward."""
    policy_id: str | None = None
    """The policy whose steps are read from a multi-agent RLlib log."""
    sheet: str | None = Field(None, coerce_numbers_to_str=True)
    """The sheet of a workbook. Default: the one whose header has the table's columns."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text table. Default: the one that its numbers show."""
    encoding: str | None = None
    """The encoding of a text table. Default: Unicode, or the Windows code page that its text shows."""
    time_format: str | None = None
    """The `strptime` format of the time column, such as `%d/%m/%Y %H:%M`. Default: detected."""
