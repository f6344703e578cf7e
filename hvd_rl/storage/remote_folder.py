"""Reads and writes a folder behind a URL. No failure passes for a missing file, and no message holds a credential."""

import asyncio
import contextlib
import fnmatch
import functools
import glob
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from hvd_rl.atomic import remove_abandoned_drafts, write_whole
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError, ReportedError, missing_extra
from hvd_rl.urls import require_no_credentials, url_of, without_credentials

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_THREADS = 8
_TICK_SECONDS = 0.5  # the watchdog takes a thread that never wakes for a stuck one
_MAX_CAUSE_LENGTH = 300
# The clients would try a server that accepts connections and never answers for many minutes, and in silence.
_SILENT_SECONDS = 5.0
_ANSWER_SECONDS = 45.0  # for a request whose answer is short
_CLIENTS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "hf": ("huggingface_hub", "hf")}  # with their extras
# What the clients call the properties that change with a file's contents.
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "blob_id")
Item = TypeVar("Item")
Result = TypeVar("Result")


class Entry(NamedTuple):
    """What a listing says of a file or a folder."""

    is_folder: bool
    size: int | None
    version: str  # empty if the server gives none


_FOLDER = Entry(is_folder=True, size=0, version="")


class _Connection(NamedTuple):
    client: "AbstractFileSystem"
    root: str  # the folder's path, as the client names it


class RemoteFolder:
    """A folder in object storage, or a mounted folder if `url` is a plain path.

    Names are relative to the folder, and only `matches` takes one as a pattern. The methods raise InputError for what
    another try would not mend, and JobError for an outage.
    """

    def __init__(self, url: str, console: Console | None = None) -> None:
        require_no_credentials(url)
        self._console = console or Console()
        self._has_said_it_waits = False
        self.url = (url_of(url) or url).removeprefix("file://")
        self.mounted = None if url_of(self.url) else Path(self.url)
        if not self.mounted:
            self._require_client(given_url=url)

    def _require_client(self, given_url: str) -> None:
        """Raises InputError unless the URL names a bucket, and a client for its scheme is installed."""
        scheme, _, bucket_and_name = self.url.partition("://")
        bucket, _, _ = bucket_and_name.partition("/")
        if "::" in self.url or not bucket:
            raise InputError(f"{given_url}: should have the form s3://BUCKET/FOLDER.")
        from fsspec import get_filesystem_class

        try:
            get_filesystem_class(scheme)
        except ImportError as error:
            cure = missing_extra(*_CLIENTS[scheme], "It") if scheme in _CLIENTS else error
            raise InputError(f"{given_url}: cannot be opened. {cure}") from None
        except ValueError:
            raise InputError(f"{given_url}: fsspec knows no storage called {scheme}.") from None

    @functools.cached_property
    def _connection(self) -> _Connection:
        import fsspec
        from fsspec.dircache import DirCache

        if self.mounted:
            return _Connection(fsspec.filesystem("file"), str(self.mounted.absolute()))
        client, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)  # a cached one has earlier keys
        if isinstance(client.dircache, DirCache):  # the Hub's client has a cache of its own, and is only read
            client.dircache.use_listings_cache = False  # other ranks write there too
        if client.async_impl:
            client.loop.set_exception_handler(_report_unless_abandoned)
        return _Connection(client, root)

    def _path(self, name: str) -> str:
        return f"{self._connection.root.rstrip('/')}/{name}".rstrip("/")

    @contextlib.contextmanager
    def _client(self, name: str, action: str) -> Iterator["AbstractFileSystem"]:
        """Yields the client, and turns its errors into ours: "`name`: cannot be `action`: the cause"."""
        try:
            yield self._connection.client
        except ReportedError:
            raise
        except Exception as error:  # the clients' errors share no base class
            place = f"{self.url.rstrip('/')}/{name}".rstrip("/")
            message = f"{place}: cannot be {action}: {_describe_cause(error)}."
            if isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError):
                raise InputError(message) from None
            raise JobError(message) from None

    def _answer(self, request: Callable[[], Result], seconds: float | None) -> Result:
        """Returns the request's result. It says so if that takes a while, and raises TimeoutError after `seconds`."""
        answer: Future[Result] = Future()

        def ask() -> None:
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, name="storage request", daemon=True).start()
        waited = 0.0
        while not wait([answer], _TICK_SECONDS).done:
            waited += _TICK_SECONDS
            if waited >= _SILENT_SECONDS and not self._has_said_it_waits:
                self._has_said_it_waits = True
                self._console.say(f"waiting for an answer from {self.url}")
            if seconds is not None and waited >= seconds:
                raise TimeoutError(f"no answer within {seconds:g} s")
        return answer.result()

    def entry(self, name: str) -> Entry | None:
        """Returns what is known of a file or folder, or None if there is none."""
        with self._client(name, "read") as client, contextlib.suppress(FileNotFoundError):
            return _as_entry(self._answer(lambda: client.info(self._path(name)), _ANSWER_SECONDS))
        return None

    def children(self, folder: str = "") -> dict[str, Entry]:
        """Returns what lies directly in `folder`, by names that begin with `folder`.

        Every listing is made of these, because fsspec's `find`, `glob` and `walk` pass over what they cannot list.
        """
        entries: dict[str, Entry] = {}
        with self._client(folder, "read") as client, contextlib.suppress(FileNotFoundError):
            for info in self._answer(lambda: client.ls(self._path(folder), detail=True), seconds=None):
                path = info["name"].rstrip("/")
                name = _join(folder, _last_part(path))
                # Some tools mark a folder with an empty file of its name.
                if path != self._path(folder) and (name not in entries or info["type"] == "directory"):
                    entries[name] = _as_entry(info)
        return entries

    def files(self, folder: str = "", wanted: Callable[[str], object] = bool) -> dict[str, Entry]:
        """Returns the `wanted` files at any depth below `folder`. A folder that is not wanted is not entered."""
        entries = self._descendants([folder], wanted)
        return {name: entry for name, entry in entries.items() if not entry.is_folder}

    def matches(self, pattern: str) -> dict[str, Entry]:
        """Returns the files and folders that match a pattern. As in `glob.glob`, a wildcard matches no hidden name."""
        parts = pattern.split("/")
        matches = {"": _FOLDER}
        for depth, part in enumerate(parts, start=1):
            folders = _folders_among(matches)
            if part == "**":
                matches = dict.fromkeys(folders, _FOLDER) | self._descendants(folders, _matcher("*"))
            elif glob.has_magic(part) or depth == len(parts):
                matches = self._wanted_children(folders, _matcher(part))
            else:  # no listing is needed, since the next one shows whether this folder exists
                matches = {_join(folder, part): _FOLDER for folder in folders}
        return matches

    def _descendants(self, folders: list[str], wanted: Callable[[str], object]) -> dict[str, Entry]:
        descendants: dict[str, Entry] = {}
        while folders:
            level = self._wanted_children(folders, wanted)
            descendants |= level
            folders = _folders_among(level)
        return descendants

    def _wanted_children(self, folders: list[str], wanted: Callable[[str], object]) -> dict[str, Entry]:
        listings = in_parallel(self.children, folders)
        return {name: entry for listing in listings for name, entry in listing.items() if wanted(name)}

    def read(self, name: str) -> bytes | None:
        """Returns a file's contents, or None if there is no such file."""
        with self._client(name, "read") as client, contextlib.suppress(FileNotFoundError):
            return client.cat_file(self._path(name))
        return None

    def read_small(self, name: str) -> bytes | None:
        """Works like `read`, for a file so small that a long wait means an outage."""
        with self._client(name, "read"):
            return self._answer(lambda: self.read(name), _ANSWER_SECONDS)

    def download(self, name: str, file: Path) -> None:
        with self._client(name, f"copied to {file.parent}") as client:
            client.get_file(self._path(name), str(file))

    def is_private(self, name: str) -> bool:
        """Returns whether a copy of the file should be its owner's alone. No listing tells who may read a bucket."""
        return not self.mounted or is_closed(self.mounted, name)

    def write(self, name: str, data: bytes, *, private: bool = False) -> None:
        """Writes a file, which appears whole or not at all. In a mounted folder, a `private` one is its owner's."""
        with self._client(name, "written") as client:
            if self.mounted:
                (self.mounted / name).parent.mkdir(parents=True, exist_ok=True)
                write_whole(self.mounted / name, data, private=private)
            else:
                client.pipe_file(self._path(name), data)

    def remove(self, name: str) -> None:
        """Removes a file, if it exists."""
        with self._client(name, "removed") as client, contextlib.suppress(FileNotFoundError):
            client.rm_file(self._path(name))

    def tidy(self, folder: str, *, remove: bool = False) -> None:
        """Removes a mounted folder's abandoned drafts and, with `remove`, the folder itself if it is then empty.

        Object storage has neither drafts nor empty folders.
        """
        if not self.mounted:
            return
        remove_abandoned_drafts(self.mounted / folder)
        if remove:
            with contextlib.suppress(OSError):
                (self.mounted / folder).rmdir()


def is_closed(folder: Path, name: str) -> bool:
    """Returns whether other users are kept from a file by its own mode, the folder's, or that of one in between."""
    needed_rights = {folder / name: stat.S_IROTH} | {
        folder / parent: stat.S_IXOTH for parent in Path(name).parents
    }
    for path, right in needed_rights.items():
        with contextlib.suppress(FileNotFoundError):
            if not path.stat().st_mode & right:
                return True
    return False


def _report_unless_abandoned(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Keeps quiet about a task that a failed request has left behind, since the request raises its own error."""
    if "future" not in context:
        loop.default_exception_handler(context)


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}".removeprefix("/")


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]


def _folders_among(entries: dict[str, Entry]) -> list[str]:
    return [name for name, entry in entries.items() if entry.is_folder]


def _matcher(pattern_part: str) -> Callable[[str], bool]:
    """Returns a test of whether a name's last part matches. Only a pattern with a leading dot matches a hidden name."""

    def matches(name: str) -> bool:
        last_part = _last_part(name)
        if last_part.startswith(".") and not pattern_part.startswith("."):
            return False
        return fnmatch.fnmatchcase(last_part, pattern_part)

    return matches


def _as_entry(info: dict[str, Any]) -> Entry:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(is_folder=info["type"] == "directory", size=info.get("size"), version=version)


def _describe_cause(error: Exception) -> str:
    """Returns a client's error as one short line without credentials."""
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    one_line = " ".join(without_credentials(str(cause)).split())
    return one_line[:_MAX_CAUSE_LENGTH].rstrip(".")


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Returns the result of `work` for each item. After a failure it starts no more, and raises that failure.

    It uses daemon threads, so that a request that hangs does not keep a stopped job from ending.
    """
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    failures: list[Exception] = []

    def attempt(item: Item) -> Any:
        if failures:
            return None
        try:
            return work(item)
        except Exception as error:
            failures.append(error)
            return None

    with ThreadPool(min(_THREADS, len(items))) as pool:
        results = pool.map_async(attempt, items, chunksize=1)
        while not results.ready():
            results.wait(_TICK_SECONDS)
    if failures:
        raise failures[0]
    return results.get()
