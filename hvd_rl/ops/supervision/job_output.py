"""Reads from a job's messages how it began and how it ended, while passing them on.

They are the one thing that every launcher brings back from every host. The run folder may be out of reach, and
`horovodrun` has one exit status for all that goes wrong.
"""

import contextlib
import os
import re
import sys
import threading
from pathlib import Path
from typing import NamedTuple

_HEADER = re.compile(r"hvd_rl \S+: .+ ranks?, into (?P<run>.+)")
_RESUMED = re.compile(
    r"resumed from checkpoints/\S+ \(of \d+ learning ranks?\): "
    r"(?:(?P<steps>[\d,]+) steps, )?(?P<updates>[\d,]+) updates"
)
_STOPPED = re.compile(r"stopped by (?P<cause>.+) (?:at update [\d,]+|before training)\. The same command")
_FOLDER_IN_USE = "another job is running in this folder"
_HOROVODRUNS_STATUS = re.compile(r"Exit code: (?P<status>\d+)")
_MAX_LINE_BYTES = 1 << 16
_LAST_WORDS_SECONDS = 2  # a process that the command left behind may keep the pipe open


class Position(NamedTuple):
    """Where a run stood."""

    run: Path
    env_steps: int
    updates: int


class JobOutput:
    """Copies what is written to `writing_end` to standard error."""

    def __init__(self) -> None:
        self.starts: list[Position] = []  # from where each of the command's runs went on
        self.stop_cause: str | None = None
        self.found_folder_in_use = False
        self.status_of_rank: int | None = None  # of the first that failed, if horovodrun has named it
        reading_end, self.writing_end = os.pipe()
        self._reader = threading.Thread(target=self._copy, args=(reading_end,), daemon=True)
        self._reader.start()

    @property
    def run(self) -> Path | None:
        """The folder of the latest job that has got as far as its header."""
        return self.starts[-1].run if self.starts else None

    def close(self) -> None:
        os.close(self.writing_end)
        self._reader.join(_LAST_WORDS_SECONDS)

    def _copy(self, descriptor: int) -> None:
        unfinished_line = b""
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            while data := pipe.read(_MAX_LINE_BYTES):
                with contextlib.suppress(OSError):  # a closed terminal must not block the job
                    sys.stderr.buffer.write(data)
                    sys.stderr.buffer.flush()
                *lines, unfinished_line = (unfinished_line[-_MAX_LINE_BYTES:] + data).split(b"\n")
                for line in lines:
                    self._read(os.fsdecode(line).rstrip("\r"))

    def _read(self, line: str) -> None:
        if header := _HEADER.search(line):
            self.starts.append(Position(Path(header["run"]), 0, 0))
            self.stop_cause = None
        elif (resumed := _RESUMED.search(line)) and self.run:
            steps, updates = (int((count or "0").replace(",", "")) for count in resumed.groups())
            self.starts[-1] = Position(self.run, steps, updates)
        elif stopped := _STOPPED.search(line):
            self.stop_cause = stopped["cause"]
        elif status := _HOROVODRUNS_STATUS.fullmatch(line):
            self.status_of_rank = int(status["status"])
        elif _FOLDER_IN_USE in line:
            self.found_folder_in_use = True
