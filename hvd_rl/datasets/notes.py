"""What readers noticed: warnings, doubts, dropped rows, and episode ends that may be time limits."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from hvd_rl.errors import InputError

# Reasons for dropping a row that several formats share.
NO_SUCCESSOR = "the step did not end the task, and the next observation was not logged"
REPEATED = "another file of the log holds the same step"
WRITTEN_TWICE = "the row repeats another, with the same step or time"


@dataclass
class Notes:
    """What a reader noticed while it opened a log, or read one part of it."""

    warnings: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    # The lengths of episodes that were taken as terminated, in a log with one flag for every kind of end.
    unclear_ends: Counter[int] = field(default_factory=Counter)
    left_out: list[tuple[str | int, ...]] = field(default_factory=list)  # keys that hold no numbers
    missing: Counter[str] = field(default_factory=Counter)  # a table's rows without a value, by feature
    # For these a strict reading refuses the log, once it is open.
    doubts: list[str] = field(default_factory=list)
    doubts_if_alone: list[str] = field(default_factory=list)  # which other files of the dataset would answer
    refuses_at_once: bool = False

    def leaves_out(self, path: tuple[str | int, ...]) -> bool:
        """Returns whether a part of the observation that holds no numbers can be left out, and notes it if so.

        Only a dict's key can: leaving out a tuple's member would renumber the others.
        """
        is_key = bool(path) and isinstance(path[-1], str)
        if is_key:
            self.left_out.append(path)
        return is_key

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def doubt(self, text: str) -> None:
        """Notes that the log may mean something else. `text` has the place, and names the setting that decides."""
        if self.refuses_at_once:
            raise InputError(text)
        self.doubts.append(text)

    def drop(self, reason: str, rows: int = 1) -> None:
        if rows:
            self.dropped[reason] += int(rows)


class Ledger:
    """The sum of the parts' notes, each counted once however often, and from whichever thread, it is read."""

    def __init__(self) -> None:
        self.total = Notes()
        self._counted: set[int] = set()
        self._lock = threading.Lock()

    def add(self, notes: Notes, part: int | None = None) -> None:
        """Adds notes to the total, unless they are from a part that has been counted."""
        if not (notes.warnings or notes.dropped):
            return
        with self._lock:
            if part in self._counted:
                return
            if part is not None:
                self._counted.add(part)
            for text in notes.warnings:
                self.total.warn(text)
            self.total.dropped.update(notes.dropped)
