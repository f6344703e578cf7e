"""Writes `metrics.jsonl` and the TensorBoard events, which hold the same values."""

import io
import json
import re
import socket
import time
import uuid
from pathlib import Path

import tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter

from hvd_rl.atomic import write_whole

# The names of the event files that we write. Any others are the user's or the profiler's.
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\..*\.[0-9a-f]{6}")


class MetricsLog:
    """One job's log of metrics, on rank 0. A position is in env steps, or offline in updates."""

    def __init__(self, run: Path, kept_lines: int, progress: tuple[int, int], position: int) -> None:
        """Cuts the run's log back to the checkpoint that the job resumes from, and begins a new event file.

        That checkpoint covers the first `kept_lines`, and `progress` is its env steps and updates. Later lines
        describe work that was lost and is about to be done again, so they are dropped. Only an evaluation of that
        very checkpoint stays.
        """
        self._file = run / "metrics.jsonl"
        event_folder = run / "tensorboard"

        old_lines = _read_whole_lines(self._file)
        env_steps, updates = progress
        evaluations = [line for line in old_lines[kept_lines:] if _is_evaluation_at(line, env_steps, updates)]
        lines = old_lines[:kept_lines] + evaluations
        if self._file.exists() and not lines:  # the run starts over
            _remove_event_files(event_folder)
        write_whole(self._file, b"".join(lines))
        self.lines = len(lines)
        self.ends_with_evaluation = bool(evaluations)
        self._last_line = lines[-1] if lines else b""

        event_folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
        self._event_file = event_folder / name
        self._add_event(file_version="brain.Event:2")
        # This makes TensorBoard drop the lost work too.
        self._add_event(step=position + 1, session_log={"status": tf.compat.v1.SessionLog.START})

    def write(self, position: int, values: dict[str, float]) -> None:
        """Adds a line. TensorBoard gets the values with a group, such as `train/loss`, and not the counters.

        A job that ended between its final evaluation and its summary is resumed to evaluate again. That evaluation
        takes the place of the first.
        """
        line = json.dumps(values).encode() + b"\n"
        progress = int(values["env_steps"]), int(values["updates"])
        if _is_evaluation_at(line, *progress) and _is_evaluation_at(self._last_line, *progress):
            if json.loads(self._last_line) | {"seconds": values["seconds"]} == values:
                return
            write_whole(self._file, b"".join([*_read_whole_lines(self._file)[:-1], line]))
        else:
            _append(self._file, line)
            self.lines += 1
        self._last_line = line
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items() if "/" in name]
        self._add_event(step=position, summary={"value": scalars})

    def _add_event(self, **fields: object) -> None:
        event = tf.compat.v1.Event(wall_time=time.time(), **fields)
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        _append(self._event_file, record.getvalue())


def _read_whole_lines(file: Path) -> list[bytes]:
    """Returns the file's lines, without a last one that a killed job left unfinished."""
    if not file.exists():
        return []
    return [line for line in file.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]


def _is_evaluation_at(line: bytes, env_steps: int, updates: int) -> bool:
    counters = json.dumps({"env_steps": env_steps, "updates": updates})
    beginning = counters.removesuffix("}") + ","
    return line.startswith(beginning.encode()) and b'"train/' not in line


def _remove_event_files(folder: Path) -> None:
    for file in folder.glob("*"):
        if _EVENT_FILE.fullmatch(file.name):
            file.unlink()


def _append(file: Path, data: bytes) -> None:
    try:
        with file.open("ab") as stream:
            stream.write(data)
    except OSError as error:  # the error of a full disk does not name the file
        raise OSError(error.errno, error.strerror, str(file)) from None
