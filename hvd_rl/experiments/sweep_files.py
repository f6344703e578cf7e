"""`sweep.json`, which lists every run that a sweep was asked for, and the note that a failed run leaves."""

import json
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from hvd_rl.atomic import staged
from hvd_rl.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "sweep.json"
FAILURE = "failure.json"


class Manifest(NamedTuple):
    keys: list[str]
    runs: list[str]


def read_manifest(sweep: Path) -> Manifest | None:
    file = sweep / MANIFEST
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
        return Manifest([str(key) for key in data["keys"]], [str(path) for path in paths])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{file}: is no sweep's list of runs ({type(error).__name__}: {error}). "
            "If it is damaged, remove it and run the sweep command again."
        ) from None


def write_manifest(sweep: Path, manifest: Manifest) -> None:
    _write(sweep / MANIFEST, manifest._asdict())


def write_failure(run: Path, cause: str) -> None:
    """A run that was refused or killed has no summary to say so."""
    _write(run / FAILURE, {"error": cause})


def read_failure(run: Path) -> str | None:
    try:
        return str(json.loads((run / FAILURE).read_bytes())["error"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(file: Path, data: dict[str, Any]) -> None:
    with staged(file) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION} | data, indent=2) + "\n")
