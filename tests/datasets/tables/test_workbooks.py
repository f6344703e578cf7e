"""Workbooks with cells far from their table, and with several sheets."""

import tracemalloc
import zipfile

import openpyxl
import pytest
from openpyxl.styles import Font
from openpyxl.xml.constants import SHEET_MAIN_NS

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import steps_of

HEADER = ["x", "action", "reward", "terminated"]


def book_with(rows):
    book = openpyxl.Workbook()
    for row in [HEADER, *([number, number % 2, 1, True] for number in range(rows))]:
        book.active.append(row)
    return book


def with_replaced(file, old, new):
    changed = file.with_name("changed.xlsx")
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return changed


def test_formatted_cells_in_the_last_column_cost_no_memory(tmp_path):
    book = book_with(200)
    for row in range(1, 202):
        book.active[f"XFD{row}"].font = Font(bold=True)
    book.save(tmp_path / "log.xlsx")
    assert [step[0] for step in steps_of(tmp_path)] == [[number] for number in range(200)]
    tracemalloc.start()
    try:
        open_dataset(tmp_path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10e6  # The padded rows alone would take 26 MB.


def test_a_row_past_excels_last_is_refused(tmp_path):
    book_with(2).save(tmp_path / "log.xlsx")
    with pytest.raises(InputError, match="past row 1,048,576"):
        open_dataset(with_replaced(tmp_path / "log.xlsx", b'<row r="3"', b'<row r="2000000000"'))


def test_cells_that_would_make_a_huge_table_are_refused(tmp_path):
    book = book_with(2)
    for place in range(5, 2500):
        book.active.cell(place, place, 1)
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(InputError, match=r"would grow to 100 MB .* the limit is 300 times"):
        open_dataset(tmp_path / "log.xlsx")


def test_one_long_text_in_many_cells_is_refused(tmp_path):
    book = book_with(0)
    for _ in range(2500):
        book.active.append([7, 0, 1, True])
    book.save(tmp_path / "log.xlsx")
    file = with_replaced(tmp_path / "log.xlsx", b't="n"><v>7</v>', b't="s"><v>0</v>')
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/texts.xml" ContentType="{kind}"/><Default Extension="rels"'
    file = with_replaced(file.rename(tmp_path / "shared.xlsx"), b'<Default Extension="rels"', listed.encode())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        texts = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{"a" * 32_000}</t></si></sst>'
        archive.writestr("xl/texts.xml", texts)
    with pytest.raises(InputError, match="would grow to 80 MB"):
        open_dataset(file)


def test_a_second_sheet_of_the_log_is_not_skipped_but_a_summary_is(tmp_path):
    book = book_with(2)
    book.create_sheet("summary").append(["action", "reward"])
    book.save(tmp_path / "log.xlsx")
    assert (len(steps_of(tmp_path)), open_dataset(tmp_path).warnings) == (2, [])
    book.create_sheet("february").append(HEADER[:3])
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(InputError, match=r"Sheet, february\. Name one with dataset\.sheet"):
        open_dataset(tmp_path)
    assert len(steps_of(tmp_path, sheet="Sheet")) == 2


def test_a_merged_range_states_its_value_for_each_row(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["episode", *HEADER])
    for number in range(6):
        book.active.append([7 + number // 3, number, number % 2, 1, number % 3 == 2])
    book.active.merge_cells("A2:A4")
    book.active.merge_cells("A5:A7")
    book.save(tmp_path / "log.xlsx")
    (block,) = open_dataset(tmp_path).blocks()
    assert (block.ids.tolist(), block.lengths.tolist()) == ([7, 8], [3, 3])
