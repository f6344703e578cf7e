"""The checkpoints in one folder. A checkpoint exists from the moment its manifest does."""

import hashlib
import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from hvd_rl.atomic import write_whole
from hvd_rl.errors import InputError

FORMAT_VERSION = 1
Manifest = dict[str, Any]


def folder_name(number: int) -> str:
    return f"{number:06d}"


def _numbered(root: Path) -> list[int]:
    """Newest first, whether whole or not."""
    return sorted((int(path.name) for path in root.glob("[0-9]*") if path.name.isdigit()), reverse=True)


def committed_numbers(root: Path) -> list[int]:
    return [number for number in _numbered(root) if (root / folder_name(number) / "manifest.json").exists()]


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def commit(root: Path, manifest: Manifest) -> None:
    manifest = {"format_version": FORMAT_VERSION} | manifest
    text = json.dumps({"sha256": _digest(manifest), "checkpoint": manifest})
    write_whole(root / folder_name(manifest["number"]) / "manifest.json", text.encode())


def read_manifest(root: Path, number: int) -> Manifest | None:
    """None if it is damaged. The version is inside the checksum, so damage never passes for a newer format."""
    file = root / folder_name(number) / "manifest.json"
    try:
        stored = json.loads(file.read_bytes())
        manifest = stored["checkpoint"]
        if stored["sha256"] != _digest(manifest):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{file}: has format version {manifest['format_version']}, and this hvd_rl reads up to "
            f"{FORMAT_VERSION}. Upgrade hvd_rl."
        )
    return manifest


def set_aside_after(root: Path, resumed: int) -> None:
    """Clears the numbers that the resumed run will use. What was once committed is renamed, not deleted."""
    committed = committed_numbers(root)
    for number in _numbered(root):
        folder = root / folder_name(number)
        if number > resumed and number in committed:
            folder.rename(root / f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}")
        elif number > resumed:
            shutil.rmtree(folder)


def prune(root: Path, keep: int) -> None:
    """Deletes older checkpoints, and the replay that only they needed. No rank may be writing."""
    kept = committed_numbers(root)[:keep]
    for number in set(_numbered(root)) - set(kept):
        (root / folder_name(number) / "manifest.json").unlink(missing_ok=True)
        shutil.rmtree(root / folder_name(number), ignore_errors=True)
    manifests = filter(None, (read_manifest(root, number) for number in kept))
    needed = {root / segment["file"] for manifest in manifests for segment in manifest["replay"]}
    for file in set(root.glob("replay/*")) - needed:
        file.unlink(missing_ok=True)
