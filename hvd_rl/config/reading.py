"""Settings that say how a dataset's files are read."""

from pydantic import Field

from hvd_rl.config.section import Section


class ReadingSettings(Section):
    """The keys under `dataset` that are also keyword arguments of `open_dataset`."""

    action_count: int | None = Field(None, ge=1, le=100_000)
    """How many actions there are. Default: what the env or the dataset states, else the range in the data."""
