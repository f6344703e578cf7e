"""Matches the text of cells with categories or action labels, however they were typed."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.tables.table import Sheets


def composed(cell: str) -> str:
    """Returns the text with each accented letter as one character."""
    return unicodedata.normalize("NFC", cell)


def loose(cell: str) -> str:
    """Returns the text without differences of letter case, spacing, letter width and a closing period."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    return re.sub(r"(?<=\w)\.$", "", text)


def without_zero_fraction(text: str) -> str:
    """Returns `7` for `7.0`, which is how pandas writes that code in a column that lacks a value."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def _as_code(cell: str) -> str:
    return without_zero_fraction(loose(cell))


def _without_leading_zeros(cell: str) -> str:
    """Returns `7` for `007`, as a spreadsheet or pandas leaves that code."""
    return re.sub(r"^0+(?=\d+$)", "", _as_code(cell))


def merge_spellings(sheets: Sheets, name: str, texts: list[str], notes: Notes) -> tuple[str, ...]:
    """Returns a column's categories. Of `texts` that differ only in case or spacing, the commonest stands for all."""
    prefix = f"{sheets.first.file}: in `{name}`,"
    cells, cell_of_row = sheets.distinct(name)
    counts = dict(zip(map(composed, cells), np.bincount(cell_of_row).tolist(), strict=True))
    spellings = {loose(text): text for text in sorted(texts, key=lambda text: counts.get(text, 0))}
    replaced = next((text for text in texts if spellings[loose(text)] != text), None)
    # `m` and `M`, or `y` and `Y`, are one answer typed two ways. `a` and `A` may be two codes.
    if replaced and len(replaced) == 1 and loose(replaced) not in "mfynt":
        notes.doubt(
            f"{prefix} {replaced!r} and {spellings[loose(replaced)]!r} may be one value or two. Spell them alike, or "
            "list the column in dataset.columns.categorical, or the actions in dataset.action_labels."
        )
    elif replaced:
        notes.warn(f"{prefix} {replaced!r} is read as {spellings[loose(replaced)]!r}.")

    return tuple(spellings[key] for key in sorted(spellings))


def indices_among(cells: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Returns each cell's position among the `known` texts, or -1.

    Cells that do not match exactly are compared in ever looser forms, as long as those keep the texts apart.
    """
    indices = np.full(len(cells), -1)
    for normalize in (composed, loose, _as_code, _without_leading_zeros):
        positions = {normalize(text): index for index, text in enumerate(known)}
        if len(positions) == len(known) or normalize is composed:
            unmatched = np.flatnonzero(indices < 0)
            indices[unmatched] = [positions.get(normalize(cells[index]), -1) for index in unmatched.tolist()]
    return indices
