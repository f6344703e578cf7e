"""Settings that a run changes on purpose as it resumes, and the record of that."""

import datetime
import json
from pathlib import Path
from typing import Any

from hvd_rl.atomic import write_whole
from hvd_rl.config.comparing import changed_values, experiment_settings
from hvd_rl.config.settings import Config
from hvd_rl.runs.checkpoints.manifests import Change, Manifest
from hvd_rl.training.compatibility import with_added_keys

FORMAT_VERSION = 1


def new_changes(manifest: Manifest, config: Config) -> list[Change]:
    now, progress = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), manifest.progress
    changed = changed_values(with_added_keys(manifest.settings), experiment_settings(config))
    return [
        Change(key=key, old=old, new=new, env_steps=progress.env_steps, updates=progress.updates, time=now)
        for key, (old, new) in changed.items()
    ]


def describe(change: Change) -> str:
    return f"{change.key} changes from {json.dumps(change.old)} to {json.dumps(change.new)}"


def write_changes(run: Path, changes: list[Change]) -> None:
    """A copy of the checkpoint's list. A change that no checkpoint followed is lost with the work after it."""
    file = run / "changes.jsonl"
    lines: list[dict[str, Any]] = [
        change.model_dump() | {"format_version": FORMAT_VERSION} for change in changes
    ]
    if lines:
        write_whole(file, "".join(json.dumps(line) + "\n" for line in lines).encode())
    elif file.is_file() and b'"format_version"' in file.read_bytes():
        file.unlink()


def env_changed_since(updates: int, changes: list[Change]) -> bool:
    """Then a score from that time does not compare with today's."""
    return any(
        c.key.startswith(("env.kwargs", "env.max_episode_steps")) and c.updates >= updates for c in changes
    )
