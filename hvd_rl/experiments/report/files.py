"""Writes a report's files, and replaces only those that a report wrote."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hvd_rl.atomic import staged
from hvd_rl.datasets.command_line import printable
from hvd_rl.errors import InputError
from hvd_rl.experiments.report.figures import REPORT_MARK
from hvd_rl.experiments.report.run_table import CSV_HEADER


def write_files(files: Sequence[tuple[Path, bytes]]) -> list[Path]:
    """Writes each file's bytes, and returns the files of an earlier report that it replaced.

    Raises InputError before it writes any, if one is named twice or would replace something else.
    """
    for file, count in Counter(file.resolve() for file, _ in files).items():
        if count > 1:
            raise InputError(f"{printable(str(file))}: is named for two outputs. Give each its own name.")
    replaced = [file for file, _ in files if require_replaceable(file)]
    for file, data in files:
        with staged(file) as draft:
            draft.write_bytes(data)
    return replaced


def require_replaceable(file: Path) -> bool:
    """Returns whether the file exists. Raises InputError if it does, and no report wrote it."""
    try:
        if not file.exists():
            return False
        data = file.read_bytes() if file.is_file() else b""
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}.") from None
    if REPORT_MARK.encode() in data or data.startswith(CSV_HEADER.encode()):
        return True
    raise InputError(f"{file}: already exists, and no report wrote it. Remove it, or choose another name.")
