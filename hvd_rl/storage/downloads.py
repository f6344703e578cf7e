"""Keeps this host's copy of remote files equal to them, so that whatever reads local files can read those."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from hvd_rl.atomic import drafted, remove_abandoned_drafts, write_whole
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.console import bytes_text
from hvd_rl.errors import InputError
from hvd_rl.storage.remote_folder import Entry, RemoteFolder, in_parallel
from hvd_rl.urls import require_no_credentials

_DISK_RESERVE_BYTES = 64 << 20
_HUB_REPOSITORY = re.compile(r"(?:(?:datasets|spaces|buckets)/)?+[\w.-]+/[\w.-]+(?:[@/].*)?")
_HUB_ADVICE = (
    "A dataset on the Hub is hf://datasets/OWNER/NAME/PATH, or OWNER/NAME@REVISION/PATH, and a private one needs "
    "HF_TOKEN."
)


class Downloads:
    """This host's copy of the bucket that `url` lies in, which holds the files that have been fetched.

    The copy has the same folders as the bucket, since readers may take meaning from them. `name` is the URL's place
    in the bucket, and `path` is its place in the copy.
    """

    def __init__(self, url: str) -> None:
        require_no_credentials(url)
        scheme, _, bucket_and_name = url.partition("://")
        bucket, _, name = bucket_and_name.partition("/")
        self._is_on_hub = scheme == "hf"
        if self._is_on_hub and not _HUB_REPOSITORY.fullmatch(bucket_and_name):
            raise InputError(f"{url}: names no repository. {_HUB_ADVICE}")
        self._url = url
        self._remote = RemoteFolder(f"{scheme}://{bucket}")
        self._cache = cache_folder() / "downloads"
        self._root = self._path_inside(self._cache / scheme, bucket)
        self.name = name.strip("/")
        self.path = self._path_inside(self._root, self.name)

    def fetch(self, name: str, *, pattern: bool = False) -> dict[str, Path]:
        """Brings the copy of a file, a folder or a pattern's matches up to date, and returns their paths by name.

        The result is empty if the bucket has no such thing. A file called `name` comes before a pattern's matches.
        """
        exact_match = self._remote.entry(name)
        if exact_match:
            matches = {name: exact_match}
        elif pattern and glob.has_magic(name):
            matches = self._remote.matches(name)
        else:
            matches = {}
        if (
            self._is_on_hub and name == self.name and not matches
        ):  # the Hub passes a private one off as missing
            raise InputError(f"{self._url}: no such file or folder. {_HUB_ADVICE}")
        with self._writing():
            if not exact_match:
                self._remove_stale_copies(name, keep={})
            files: dict[str, Entry] = {}
            for match, entry in matches.items():
                files_of_match = self._files_of(match, entry)
                self._remove_stale_copies(match, keep=files_of_match)
                files |= files_of_match
            self._download(
                {file: entry for file, entry in files.items() if not self._is_current(file, entry)}
            )
        return {match: self._root / match for match in matches if (self._root / match).exists()}

    def _path_inside(self, folder: Path, name: str) -> Path:
        """Returns `folder / name`. Raises InputError if that would lie outside the folder."""
        if ".." in name.split("/") or name.startswith("/"):
            raise InputError(f"{self._url}: the name {name} leads out of its folder.")
        return folder / name

    def _files_of(self, name: str, entry: Entry) -> dict[str, Entry]:
        """Returns the files below a remote folder, or the remote file itself."""
        if entry.is_folder:
            return self._remote.files(name, _is_visible)
        if entry.size == 0:  # some tools mark a folder with an empty file of its name
            return self._remote.files(name, _is_visible) or {name: entry}
        return {name: entry}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Locks the copy against other processes, and turns a failure of the disk into InputError."""
        try:
            (self._cache / ".versions").mkdir(parents=True, exist_ok=True)
            self._cache.chmod(0o700)  # the bucket may be private, and nothing here says whether it is
            with FileLock(f"{self._stamp_file('.')}.lock"):  # all the ranks of a host get here at once
                yield
        except OSError as error:
            raise InputError(
                f"{self._url}: cannot be copied to {self._cache}: {error.strerror or error}. "
                "XDG_CACHE_HOME chooses another place."
            ) from None

    def _remove_stale_copies(self, name: str, keep: dict[str, Entry]) -> None:
        """Removes all at or below `name` but the files to `keep`. What is gone from the bucket must not be read."""
        path = self._path_inside(self._root, name)
        # Unlike these functions of os.path, the methods of Path raise on an overlong name.
        if os.path.isfile(path) and name not in keep:  # noqa: PTH113
            path.unlink()
        if not os.path.isdir(path):  # noqa: PTH112
            return
        has_become_a_file = name in keep
        if has_become_a_file or not keep:
            shutil.rmtree(path)
            return
        for copy in sorted(path.rglob("*"), reverse=True):  # a folder comes after its contents
            if copy.is_dir():
                if not any(copy.iterdir()):
                    copy.rmdir()
            elif str(copy.relative_to(self._root)) not in keep:
                copy.unlink()

    def _stamp_file(self, name: str) -> Path:
        return self._cache / ".versions" / hashlib.sha256(os.fsencode(self._root / name)).hexdigest()[:32]

    def _stamp(self, name: str, entry: Entry) -> bytes:
        """Returns a text that changes whenever the remote file or its copy does."""
        copy = self._path_inside(self._root, name).stat()
        return repr((entry.version, entry.size, copy.st_size, copy.st_mtime_ns)).encode()

    def _is_current(self, name: str, entry: Entry) -> bool:
        """Returns whether the copy is known to equal the remote file. Without a version from the server, it is not."""
        try:
            is_unchanged = self._stamp(name, entry) == self._stamp_file(name).read_bytes()
        except OSError:
            return False
        return is_unchanged and bool(entry.version)

    def _download(self, files: dict[str, Entry]) -> None:
        size = sum(entry.size or 0 for entry in files.values())
        free = shutil.disk_usage(self._cache).free
        if files and size + _DISK_RESERVE_BYTES > free:
            raise OSError(f"it needs {bytes_text(size)}, and {bytes_text(free)} is free")
        for folder in {(self._root / name).parent for name in files}:
            folder.mkdir(parents=True, exist_ok=True)
            remove_abandoned_drafts(folder)

        def download(name: str) -> None:
            with drafted(self._root / name) as draft:
                self._remote.download(name, draft)
                draft.chmod(0o600)
            write_whole(self._stamp_file(name), self._stamp(name, files[name]))

        in_parallel(download, files)


def _is_visible(name: str) -> bool:
    """Returns False for a hidden name, and for what Spark is still writing. No search of a folder reads those."""
    return not name.rpartition("/")[2].startswith((".", "_temporary"))
