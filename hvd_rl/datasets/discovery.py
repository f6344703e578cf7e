"""Finds the logs among the files, folders, globs, URLs and TFDS names that a user gives."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvd_rl.datasets.archives import unpacked
from hvd_rl.datasets.formats.rlds.catalogue import SCHEME, prepare_by_name
from hvd_rl.datasets.guards import Unreadable, listing, reading
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.neighbours import (
    NAME_THE_FILES,
    held_out_beside_training,
    holds_nothing_new,
    is_copy,
    stem_of,
    tables_among,
    unread_parts,
)
from hvd_rl.datasets.recognition import (
    Kind,
    NotALog,
    file_kind,
    folder_kind,
    has_data_suffix,
    home_of,
    is_packed,
)
from hvd_rl.datasets.remote import fetch_dataset
from hvd_rl.errors import InputError, suggestion
from hvd_rl.urls import url_of

# Hidden files, Spark's markers, an archive's shadows and the lock files of spreadsheets.
_SKIPPED_PREFIXES = (".", "_SUCCESS", "_temporary", "__MACOSX", "~$")


@dataclass
class Source:
    """What one reader opens at once."""

    kind: Kind
    place: Path  # a file, or the folder of a format that has one
    # Of a folder, only these shards or checkpoints. For tables and RLlib all files, as episodes cross them.
    files: list[Path]


@dataclass
class _Findings:
    """What a walk through folders has met."""

    sources: list[Source] = field(default_factory=list)
    refusals: dict[Path, NotALog] = field(default_factory=dict)  # of files that are named like logs
    others: list[Path] = field(default_factory=list)  # the files that are not
    visited: set[Path] = field(default_factory=set)


class Search(NamedTuple):
    """How to choose among the files of a folder."""

    holds_steps: Callable[[Path], bool]  # whether a table is a log
    strict: bool  # dataset.strict


def find_sources(names: list[str], search: Search) -> list[Source]:
    """Returns the logs that the names lead to, each once."""
    merged: dict[tuple[Kind, Path | None], Source] = {}
    for name in names:
        for source in _sources_of(name, search):
            episodes_cross_files = source.kind in (Kind.TABLE, Kind.RLLIB)
            key = (source.kind, None if episodes_cross_files else source.place.resolve())
            if key not in merged:
                merged[key] = source
            elif merged[key].files and source.files:
                merged[key].files.extend(source.files)
            else:
                merged[key].files = []  # one of the two names the whole folder
    for source in merged.values():
        # A file that two patterns match is still one file.
        source.files = list({file.resolve(): file for file in source.files}.values())
    return list(merged.values())


def _sources_of(name: str, search: Search) -> list[Source]:
    if name.startswith(SCHEME):
        return [Source(Kind.RLDS, prepare_by_name(name), [])]
    url = url_of(name)
    downloads = fetch_dataset(url) if url and not url.startswith("file://") else []
    if len(downloads) == 1 and not glob.has_magic(name):
        path = downloads[0]
    elif url:
        path = Path(url.removeprefix("file://"))
    else:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's may raise)
    if path.exists() and not path.is_dir():
        with reading(path):
            return _unzipped(_file_source(path), search)

    matches = downloads or _local_matches(path)
    if not matches:
        raise InputError(_not_found_message(name, path))
    sources = _logs_in(name, matches, search)
    _require_one_dataset(name, sources)
    return sources


def _local_matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    # Path.glob cannot take an absolute pattern.
    return [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207


def _unzipped(source: Source, search: Search) -> list[Source]:
    """Returns the logs inside a zip archive, and any other source as it is."""
    if source.kind != Kind.ZIP:
        return [source]
    with reading(source.place):
        folder = unpacked(source.place)
        found = _walk_all([folder])
        if found.sources and all(inner.kind == Kind.ZIP for inner in found.sources):
            raise Unreadable("holds further zip archives. Unpack it, and name those.")
        sources = _logs_in(str(source.place), [folder], search)
    _require_one_dataset(str(source.place), sources)
    return sources


def _logs_in(name: str, matches: list[Path], search: Search) -> list[Source]:
    """Returns the logs in and below these paths, with those in archives."""
    found = _walk_all(matches)
    if not found.sources:
        first_reason = next((f" {file}: {reason}" for file, reason in found.refusals.items()), "")
        raise InputError(f"{name}: holds no dataset in a known format.{first_reason}")
    if search.strict:
        return _whole_log(name, found, search)
    sources = [source for source in found.sources if not is_packed(source.place)] or found.sources
    sources = [source for source in sources if source.kind != Kind.TABLE] or sources
    return [inner for source in sources for inner in _unzipped(source, search)]


def _whole_log(name: str, found: _Findings, search: Search) -> list[Source]:
    """Returns every source that adds to the log. Raises `InputError` if one may, but cannot be read."""
    tables = [source.place for source in found.sources if source.kind == Kind.TABLE]
    sources = found.sources
    if more_tables := tables_among(found.others, tables):
        sources = sorted(
            [*sources, *map(_file_source, more_tables)], key=lambda source: natural_key(source.place)
        )
    places = [source.place for source in sources]
    _require_all_read(found, places)

    loose = [source for source in sources if source.kind != Kind.ZIP and not is_copy(source.place, places)]
    archives = [source for source in sources if source.kind == Kind.ZIP and not is_copy(source.place, places)]
    sources = loose + _new_in_archives(archives, loose, found, search)
    if any(
        source.kind != Kind.TABLE for source in sources
    ):  # Trainers leave tables of metrics beside their logs.
        sources = [
            source for source in sources if source.kind != Kind.TABLE or search.holds_steps(source.place)
        ]
    if held_out := held_out_beside_training([source.place for source in sources]):
        raise InputError(
            f"{name}: holds data for training and for testing, such as {held_out}. "
            "Name the files to read in dataset.path, as a list or a pattern."
        )
    return sources


def _require_all_read(found: _Findings, logs: list[Path]) -> None:
    stems = set(map(stem_of, logs))
    for file, reason in found.refusals.items():
        if reason.may_hold_steps and stem_of(file) not in stems:
            raise InputError(f"{file}: {reason} {NAME_THE_FILES}")
    unread = [file for file in [*found.others, *found.refusals] if file not in logs and file.stat().st_size]
    for file in unread_parts(unread, logs):
        raise InputError(
            f"{file}: may hold more of the log, but is in a format that is not read. Save it as the files beside "
            f"it are. {NAME_THE_FILES}"
        )


def _new_in_archives(
    archives: list[Source], loose: list[Source], found: _Findings, search: Search
) -> list[Source]:
    """Returns the logs in the archives, but not in those that only repeat the files beside them."""
    if not archives:
        return []
    files = [*found.others, *found.refusals, *(file for source in loose for file in _files_of(source))]
    loose_names = {file.name for source in loose for file in source.files}
    sources = []
    for archive in archives:
        if loose and holds_nothing_new(archive.place, files):
            continue
        with reading(archive.place):
            if loose and not _walk_all([unpacked(archive.place)]).sources:
                continue
        for source in _unzipped(archive, search):
            if source.place.name in loose_names or any(
                not source.files and not other.files for other in loose
            ):
                raise InputError(
                    f"{archive.place}: holds {source.place.name}, which may be another version of the data beside "
                    f"it. {NAME_THE_FILES} To read both, list both."
                )
            sources.append(source)
    return sources


def _files_of(source: Source) -> list[Path]:
    return source.files or [path for path in source.place.rglob("*") if path.is_file()]


def _walk_all(paths: list[Path]) -> _Findings:
    found = _Findings()
    for path in sorted(paths, key=natural_key):
        _walk(path, found)
    return found


def _walk(path: Path, found: _Findings) -> None:
    if path.resolve() in found.visited:  # links may form a loop
        return
    found.visited.add(path.resolve())
    with reading(path):
        if not path.is_dir():
            try:
                if has_data_suffix(path):
                    found.sources.append(_file_source(path))
                elif path.is_file():
                    found.others.append(path)
            except NotALog as reason:
                found.refusals[path] = reason
        elif kind := folder_kind(path):
            found.sources.append(Source(kind, path, []))
        else:
            for child in sorted(path.iterdir(), key=natural_key):
                if not child.name.startswith(_SKIPPED_PREFIXES):
                    _walk(child, found)


def _file_source(file: Path) -> Source:
    if home := home_of(file):
        return Source(home.kind, home.folder, [file] if home.readable_alone else [])
    return Source(file_kind(file), file, [file])


def _require_one_dataset(name: str, sources: list[Source]) -> None:
    """Refuses what one name matched if it has several formats, or several versions of one dataset."""
    first_of_kind = {source.kind: source.place for source in reversed(sources)}
    if len(first_of_kind) > 1:
        raise InputError(
            f"{name}: holds datasets of several formats ({listing(first_of_kind.values(), 4)}). "
            "Name one, or list those that belong together."
        )
    first_versions: dict[tuple[Path, str], Path] = {}
    for source in sources:
        if source.kind not in (Kind.RLDS, Kind.MINARI):
            continue
        # TFDS has folders such as `name/1.0.0`, and Minari such as `name-v0/data`.
        folder = source.place.parent if source.kind == Kind.MINARI else source.place
        versioned = re.fullmatch(r"\d+\.\d+\.\d+|(?P<dataset>.+)-v\d+", folder.name)
        if not versioned:
            continue
        first = first_versions.setdefault((folder.parent, versioned["dataset"] or ""), folder)
        if first != folder:
            raise InputError(
                f"{name}: holds two versions of one dataset, {first} and {folder}. Name one of them."
            )


def _not_found_message(name: str, path: Path) -> str:
    if glob.has_magic(name):
        return f"{name}: no file matches this pattern."
    hint = ""
    if path.parent.is_dir():
        hint = suggestion(path.name, [child.name for child in path.parent.iterdir()])
    if not hint and re.fullmatch(r"(rlu|d4rl)_\w+(/\w+)?", name):
        hint = f" For the TFDS dataset of that name, write {SCHEME}{name}."
    return f"{name}: no such file or folder.{hint}"
