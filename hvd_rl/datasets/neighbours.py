"""Decides which of the files that a search has found belong to the log, so that none is skipped or read twice."""

import filecmp
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from hvd_rl.datasets.archives import crc_of
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.recognition import has_data_suffix
from hvd_rl.datasets.split_names import is_held_out, is_training_split

NAME_THE_FILES = "To leave it out, name only the others in dataset.path, as a list or a pattern."
_UNREAD_TABLE = re.compile(
    r"\.(xls|xlsb|ods|numbers|feather|arrow|orc|avro|dta|sav|(csv|tsv|jsonl?|ndjson)\.(bz2|xz|zst|lz4))$"
)
_UNREAD_CONTAINER = re.compile(r"\.(tar|tgz|gz|bz2|xz|zst|7z|rar|npy|mat|pt|pkl|pickle)$")
_LONGEST_HEADER_BYTES = 1 << 20


def stem_of(file: Path) -> str:
    """Returns the file's name without its suffixes, in lower case."""
    return re.sub(r"(\.[a-z][a-z0-9]{0,6}|\.7z)+$", "", file.name.lower())


def tables_among(others: list[Path], tables: list[Path]) -> list[Path]:
    """Returns those `others`, such as `march.txt`, that start with the header of one of the tables."""
    if not others:
        return []
    headers = {header for header in map(_first_line, tables) if re.search(rb"\w.*[,;\t|]", header)}
    # Backups and editors' leftovers have the same header too.
    return [
        file
        for file in others
        if file.suffix.lower() in ("", ".txt", ".dat", ".log", ".gz")
        and not file.name.endswith("~")
        and _first_line(file) in headers
    ]


def _first_line(file: Path) -> bytes:
    if not file.is_file():
        return b""
    with reading(file), file.open("rb") as stream:
        return stream.readline(_LONGEST_HEADER_BYTES).removeprefix(b"\xef\xbb\xbf").strip()


def unread_parts(others: list[Path], logs: list[Path]) -> Iterator[Path]:
    """Yields those `others` that may hold more of the log: tables of other formats, and members of its series.

    One with the name of a log is that log's original.
    """
    stems = set(map(stem_of, logs))
    series = {re.sub(r"\d+", "0", stem) for stem in stems}
    for file in others:
        name = file.name.lower()
        in_series = _UNREAD_CONTAINER.search(name) and re.sub(r"\d+", "0", stem_of(file)) in series
        if stem_of(file) not in stems and (in_series or _UNREAD_TABLE.search(name)):
            yield file


def holds_nothing_new(archive_file: Path, files: list[Path]) -> bool:
    """Returns whether each data file in the archive is one of these files, as after it was unpacked."""
    files_by_size: dict[int, list[Path]] = {}
    for file in files:
        files_by_size.setdefault(file.stat().st_size, []).append(file)
    with reading(archive_file), zipfile.ZipFile(archive_file) as archive:
        members = [member for member in archive.infolist() if not Path(member.filename).name.startswith(".")]
    for member in members:
        path = Path(member.filename)
        if has_data_suffix(path):
            twins = sorted(files_by_size.get(member.file_size, []), key=lambda file: file.name != path.name)
            if not any(crc_of(file) == member.CRC for file in twins):
                return False
    return True


def is_copy(file: Path, others: list[Path]) -> bool:
    """Returns whether a file such as `log (1).csv` or `log - Copy.csv` repeats the one that it is named after."""
    original = re.sub(r"( \(\d+\)|[-_ ]+(copy|backup)( \(?\d+\)?)?)$|^copy of ", "", stem_of(file))
    if original == stem_of(file) or not file.is_file():
        return False
    return any(stem_of(other) == original and filecmp.cmp(file, other, shallow=False) for other in others)


def held_out_beside_training(places: list[Path]) -> Path | None:
    """Returns a file such as `test.csv` if another is its twin for training, such as `train.csv`."""
    paths = {place: place.absolute() for place in places}
    root = os.path.commonpath(list(paths.values()))
    words = {
        place: set(re.findall(r"[a-z]+", str(path.relative_to(root)).lower()))
        for place, path in paths.items()
    }
    common_words = set.intersection(*words.values())
    own_words = {place: " ".join(words[place] - common_words) for place in places}
    if not any(map(is_training_split, own_words.values())):
        return None
    return next((place for place in places if is_held_out(own_words[place])), None)
