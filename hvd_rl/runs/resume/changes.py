"""`changes.jsonl`: the settings that a run changed on purpose as it resumed."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvd_rl.atomic import write_whole
from hvd_rl.runs.checkpoints.manifests import Change, Progress
from hvd_rl.runs.format_version import FORMAT_VERSION
from hvd_rl.runs.resume.plan import ENV_CHANGES


def dated_changes(changed: Mapping[str, tuple[Any, Any]], progress: Progress) -> list[Change]:
    """Returns a record of each key's old and new value, at this point of the run."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return [
        Change(key=key, old=old, new=new, env_steps=progress.env_steps, updates=progress.updates, time=now)
        for key, (old, new) in changed.items()
    ]


def describe_change(change: Change) -> str:
    return f"{change.key} changes from {json.dumps(change.old)} to {json.dumps(change.new)}"


def write_changes(run: Path, changes: list[Change]) -> None:
    """Writes a copy of the checkpoint's list. A change that no checkpoint followed is lost with the work after it."""
    file = run / "changes.jsonl"
    lines = [
        json.dumps(change.model_dump() | {"format_version": FORMAT_VERSION}) + "\n" for change in changes
    ]
    if lines:
        write_whole(file, "".join(lines).encode())
    elif file.is_file() and b'"format_version"' in file.read_bytes():
        file.unlink()


def env_changed_since(updates: int, changes: list[Change]) -> bool:
    """Returns whether a score from that update no longer compares with today's."""
    keys = (*ENV_CHANGES, "env.max_episode_steps", "env.action_mask")
    return any(change.key.startswith(keys) and change.updates >= updates for change in changes)
