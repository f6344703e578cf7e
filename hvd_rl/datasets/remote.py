"""Copies a dataset that a URL names to this host, with the files that its format needs beside it."""

import glob
import re
from pathlib import Path, PurePosixPath

from hvd_rl.datasets.formats.rlds.shards import SHARD_NAME
from hvd_rl.datasets.recognition import CHECKPOINT_NAME
from hvd_rl.errors import InputError
from hvd_rl.storage.downloads import Downloads


def fetch_dataset(url: str) -> list[Path]:
    """Returns the local copy of the file or folder, or those of a pattern's matches."""
    downloads = Downloads(url)
    copies = downloads.fetch(downloads.name, pattern=True)
    if not copies:
        cause = "no file matches this pattern" if glob.has_magic(url) else "no such file or folder"
        if url.startswith("http"):
            cause += ", or its server does not answer"
        raise InputError(f"{url}: {cause}.")
    companions: set[str] = set()
    for name, copy in copies.items():
        if copy.is_file():
            companions.update(_companions(PurePosixPath(name)))
    for name in sorted(companions):
        downloads.fetch("" if name == "." else name, pattern=True)
    return list(copies.values())


def _companions(file: PurePosixPath) -> list[str]:
    """Returns names and patterns of what a file needs beside it, for the kinds that `home_of` recognizes."""
    folder = file.parent
    if SHARD_NAME.fullmatch(file.name):
        return [str(folder / "dataset_info.json"), str(folder / "features.json")]
    if checkpoint := CHECKPOINT_NAME.fullmatch(file.name):
        return [str(PurePosixPath(glob.escape(str(folder)), f"*_ckpt.{checkpoint['number']}.gz"))]
    if file.name in ("dataset_info.json", "features.json", "main_data.hdf5", "metadata.json"):
        return [str(folder)]
    if re.fullmatch(r"part-\d+\.\w+", file.name) and folder.name.isdecimal():
        return [str(folder), str(folder.parent / "metadata.json")]
    return []
