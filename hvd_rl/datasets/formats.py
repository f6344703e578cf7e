"""Which reader opens which format. Each is imported on first use, with the libraries that it needs."""

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.recognition import Kind
from hvd_rl.specs.spaces import TaskSpec


def open_source(source: Source, settings: ReadingSettings, task: TaskSpec | None) -> Log:
    with reading(source.place):
        if source.kind == Kind.RLDS:
            from hvd_rl.datasets.rlds import open_rlds

            return open_rlds(source.place, source.files, settings)
        raise Unreadable("has no reader.")
