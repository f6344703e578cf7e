"""Finds the logs among the files, folders, globs, URLs and TFDS names that a user gives."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hvd_rl.datasets.archives import unpacked
from hvd_rl.datasets.formats.rlds.catalogue import SCHEME, prepare_by_name
from hvd_rl.datasets.guards import Unreadable, listing, reading
from hvd_rl.datasets.natural_order import natural_key
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.recognition import (
    Kind,
    NotALog,
    file_kind,
    folder_kind,
    home_of,
    is_candidate,
    may_be_a_copy,
)
from hvd_rl.datasets.remote import fetch_dataset
from hvd_rl.errors import InputError, suggestion
from hvd_rl.urls import url_of

# Hidden files, Spark's markers, an archive's shadows and the lock files of spreadsheets.
_SKIPPED_PREFIXES = (".", "_SUCCESS", "_temporary", "__MACOSX", "~$")
_MOST_REASONS_SHOWN = 5


@dataclass
class Source:
    """What one reader opens at once."""

    kind: Kind
    place: Path  # a file, or the folder of a format that has one
    # Of a folder, only these shards or checkpoints. For tables and RLlib all files, as episodes cross them.
    files: list[Path]


def find_sources(names: list[str], notes: Notes) -> list[Source]:
    """Returns the logs that the names lead to, each once. Files that are passed over go into the notes."""
    merged: dict[tuple[Kind, Path | None], Source] = {}
    for name in names:
        for source in _sources_of(name, notes):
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


def _sources_of(name: str, notes: Notes) -> list[Source]:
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
            return _unzipped(_file_source(path), notes)

    matches = downloads or _local_matches(path)
    if not matches:
        raise InputError(_not_found_message(name, path))
    sources = []
    for source in _search(name, matches, notes):
        sources += _unzipped(source, notes)
    _require_one_dataset(name, sources)
    return sources


def _local_matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    # Path.glob cannot take an absolute pattern.
    return [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207


def _unzipped(source: Source, notes: Notes) -> list[Source]:
    """Returns the logs inside a zip archive, and any other source as it is."""
    if source.kind != Kind.ZIP:
        return [source]
    with reading(source.place):
        sources = _search(str(source.place), [unpacked(source.place)], notes)
        if any(inner.kind == Kind.ZIP for inner in sources):
            raise Unreadable("holds further zip archives. Unpack it, and name those.")
    _require_one_dataset(str(source.place), sources)
    return sources


def _search(name: str, matches: list[Path], notes: Notes) -> list[Source]:
    """Returns the logs in and below these paths, and warns of the files that it passes over."""
    passed_over: list[str] = []
    visited: set[Path] = set()
    sources: list[Source] = []
    for match in sorted(matches, key=natural_key):
        sources += _walk(match, visited, passed_over)
    if not sources:
        first_reason = f" {passed_over[0]}" if passed_over else ""
        raise InputError(f"{name}: holds no dataset in a known format.{first_reason}")

    sources = _without_bystanders(
        sources,
        lambda source: may_be_a_copy(source.place),
        "may be a copy of the data beside it. To add it, name it.",
        passed_over,
    )
    # Trainers leave tables of metrics beside their logs.
    sources = _without_bystanders(
        sources,
        lambda source: source.kind == Kind.TABLE,
        "is a table beside a dataset of another format.",
        passed_over,
    )
    for reason in passed_over[:_MOST_REASONS_SHOWN]:
        notes.warn(f"Not read: {reason}")
    if len(passed_over) > _MOST_REASONS_SHOWN:
        notes.warn(f"Not read: {len(passed_over) - _MOST_REASONS_SHOWN:,} more files in {name}.")
    return sources


def _without_bystanders(
    sources: list[Source], is_bystander: Callable[[Source], bool], reason: str, passed_over: list[str]
) -> list[Source]:
    """Passes over the sources of a sort that often lies beside a dataset, unless there are no others."""
    others = [source for source in sources if not is_bystander(source)]
    if not others:
        return sources
    passed_over.extend(f"{source.place}: {reason}" for source in sources if is_bystander(source))
    return others


def _walk(path: Path, visited: set[Path], passed_over: list[str]) -> Iterator[Source]:
    if path.resolve() in visited:  # links may form a loop
        return
    visited.add(path.resolve())
    with reading(path):
        if not path.is_dir():
            try:
                if is_candidate(path):
                    yield _file_source(path)
            except NotALog as reason:
                if not reason.expected:
                    passed_over.append(f"{path}: {reason}")
        elif kind := folder_kind(path):
            yield Source(kind, path, [])
        else:
            for child in sorted(path.iterdir(), key=natural_key):
                if not child.name.startswith(_SKIPPED_PREFIXES):
                    yield from _walk(child, visited, passed_over)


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
