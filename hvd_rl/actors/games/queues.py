"""Lays the steps of a game's seats end to end, in *pieces*: runs of one seat's consecutive steps.

A piece is led by copies of the rows before it, marked as NO_STEP, which hold its first observation and the rest of its
frame stack. To the replay buffer, the end of a piece is a time limit: returns are bootstrapped there.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from hvd_rl.specs.rows import NO_STEP, Rows


class Pieces(NamedTuple):
    """When the steps that a seat has taken become a piece. Until then, they wait."""

    steps: int  # when there are this many
    at_episode_end: bool = False
    at_round_end: bool = False  # so that none is older than the round


class _Row(NamedTuple):
    record: np.void  # the actor's row
    columns: dict[str, np.ndarray]  # what the policy returned with the action that led to it


class _Step(NamedTuple):
    row: _Row
    before: tuple[_Row, ...]  # the rows of the frames that it was taken from, oldest first


class GameQueue:
    """The steps of one game that no round has taken yet."""

    def __init__(self, seat_count: int, frame_stack: int, pieces: Pieces) -> None:
        self._frame_stack = frame_stack
        self._pieces = pieces
        self._latest_rows: list[tuple[_Row, ...]] = [()] * seat_count
        self._waiting: list[list[_Step]] = [[] for _ in range(seat_count)]
        self._waiting_count = 0
        self._in_pieces: deque[_Step] = deque()
        self._last_taken: _Row | None = None

    @property
    def available(self) -> int:
        """How many steps a round could take now."""
        return len(self._in_pieces) + (self._waiting_count if self._pieces.at_round_end else 0)

    def add(self, seat: int, record: np.void, columns: dict[str, np.ndarray]) -> None:
        if record["kind"] == NO_STEP:
            self._latest_rows[seat] = (_Row(record, {}),)
            return
        row = _Row(record, columns)
        before = self._latest_rows[seat]
        self._latest_rows[seat] = (*before, row)[-self._frame_stack :]
        self._waiting[seat].append(_Step(row, before))
        self._waiting_count += 1
        if len(self._waiting[seat]) >= self._pieces.steps:
            self._close_piece(seat)

    def end_episode(self, seat: int) -> None:
        if self._pieces.at_episode_end:
            self._close_piece(seat)

    def _close_piece(self, seat: int) -> None:
        self._in_pieces.extend(self._waiting[seat])
        self._waiting_count -= len(self._waiting[seat])
        self._waiting[seat] = []

    def take(self, steps: int) -> list[tuple[_Row, bool]]:
        """Returns the rows of this many steps, each with whether it completes one."""
        if self._pieces.at_round_end:
            for seat in range(len(self._waiting)):
                self._close_piece(seat)
        rows: list[tuple[_Row, bool]] = []
        for _ in range(steps):
            step = self._in_pieces.popleft()
            if step.before[-1] is not self._last_taken:
                rows += [(row, False) for row in step.before]
            rows.append((step.row, True))
            self._last_taken = step.row
        return rows


def take_rows(queues: list[GameQueue], steps: np.ndarray) -> tuple[np.ndarray, Rows]:
    """Takes this many `steps` of each game. Returns each row's game, and the rows."""
    by_game = [queue.take(count) for queue, count in zip(queues, steps.tolist(), strict=True)]
    games = np.repeat(np.arange(len(queues)), list(map(len, by_game)))
    if not len(games):
        return games, {}
    rows, is_step = zip(*(entry for entries in by_game for entry in entries), strict=True)
    records = np.frombuffer(bytearray().join(row.record.tobytes() for row in rows), rows[0].record.dtype)
    columns = {name: records[name] for name in records.dtype.names or ()}
    columns["kind"][~np.array(is_step)] = NO_STEP
    for name, example in rows[-1].columns.items():
        blank = np.zeros_like(example)
        columns[name] = np.array([row.columns.get(name, blank) for row in rows])
    return games, columns
