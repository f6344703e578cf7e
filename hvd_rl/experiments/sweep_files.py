"""The files that a sweep writes and a report reads: the sweep's `sweep.json`, and a run's `failure.json`."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hvd_rl.atomic import staged
from hvd_rl.errors import InputError

FORMAT_VERSION = 1
MANIFEST_FILE = "sweep.json"
FAILURE_FILE = "failure.json"


class SweepManifest(NamedTuple):
    """Every run that a sweep has been asked for, whether or not it has started."""

    keys: list[str]  # the settings that the sweep varies
    runs: list[str]  # folders, relative to the sweep's


def read_manifest(sweep: Path) -> SweepManifest | None:
    """Returns None if the folder has no manifest. Raises InputError if it is damaged or has a newer format."""
    file = sweep / MANIFEST_FILE
    if not file.exists():
        return None
    try:
        data = json.loads(file.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{file}: has format version {data['format_version']}. Upgrade hvd_rl to read it."
            )
        paths = [PurePosixPath(name) for name in data["runs"]]
        if any(path.is_absolute() or ".." in path.parts for path in paths):
            raise ValueError("a run lies outside the folder")
        return SweepManifest(keys=[str(key) for key in data["keys"]], runs=[str(path) for path in paths])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{file}: is no sweep's list of runs ({type(error).__name__}: {error}). "
            "If it is damaged, remove it and run the sweep command again."
        ) from None


def write_manifest(sweep: Path, manifest: SweepManifest) -> None:
    _write(sweep / MANIFEST_FILE, manifest._asdict())


def write_failure(run: Path, cause: str) -> None:
    """Records why a run failed, since one that was refused or killed leaves no summary to say so."""
    _write(run / FAILURE_FILE, {"error": cause})


def read_failure(run: Path) -> str | None:
    """Returns the cause that `write_failure` recorded, if there is one."""
    try:
        return str(json.loads((run / FAILURE_FILE).read_bytes())["error"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(file: Path, data: Mapping[str, object]) -> None:
    with staged(file) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **data}, indent=2) + "\n")
