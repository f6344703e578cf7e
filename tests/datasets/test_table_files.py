"""However a table was saved, it gives the same transitions."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_rl import InputError
from tests.datasets.damage import corrupt, cut, digests_after
from tests.datasets.samples import steps_of
from tests.datasets.writers import write_lines

HEADER = ["episode", "step", "price", "stock", "action", "reward", "terminated"]
ROWS = [
    [1, 0, 1.125, 1200, "hält", 0.5, False],
    [1, 1, -2.5, 7, "buy; more", -1.0, True],
    [2, 0, 1234.5, 9, "hält", 0.0, True],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
STEPS = [
    ([1.125, 1200], "hält", 0.5, [-2.5, 7]),
    ([-2.5, 7], "buy; more", -1, None),
    ([1234.5, 9], "hält", 0, None),
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    rows=st.permutations(ROWS),
    delimiter=st.sampled_from(",;\t|"),
    comma=st.booleans(),
    grouped=st.booleans(),
    truth=st.sampled_from([("0", "1"), ("FALSE", "TRUE"), ("FALSCH", "WAHR"), ("0.0", "1.0"), ("", "1")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    extras=st.sets(
        st.sampled_from(["title", "empty rows", "index", "upper", "padding", "empty column", "gzip"])
    ),
)
def test_every_mix_of_savings_gives_the_clean_result(
    tmp_path_factory, rows, delimiter, comma, grouped, truth, encoding, newline, quoting, extras
):
    def cell(value):
        text = f"{value:,}" if grouped and not isinstance(value, str) else str(value)
        text = truth[value] if isinstance(value, bool) else text
        return text.translate(str.maketrans(".,", ",.")) if comma else text

    lines = [
        [name.upper() if "upper" in extras else name for name in HEADER],
        *([*map(cell, row)] for row in rows),
    ]
    if "index" in extras:
        lines = [[str(number - 1) if number else "", *line] for number, line in enumerate(lines)]
    if "padding" in extras:
        lines = [[f" {text} " for text in line] for line in lines]
    if "empty column" in extras:
        lines = [[*line, ""] for line in lines]
    if "empty rows" in extras:
        lines = [[], *lines[:2], [""] * len(lines[0]), *lines[2:], []]
    if "title" in extras:
        lines = [["Log of action and reward, by episode"], ["exported", "1.2.2024"], *lines]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(lines)
    file, data = tmp_path_factory.mktemp("table") / "log.csv", text.getvalue().encode(encoding)
    file.write_bytes(gzip.compress(data) if "gzip" in extras else data)
    assert steps_of(file) == STEPS


def test_json_and_parquet_give_the_same(tmp_path):
    write_lines(tmp_path / "log.jsonl", RECORDS)
    (tmp_path / "log.json").write_text(json.dumps(RECORDS, indent=2), encoding="utf-16")
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "log.parquet", row_group_size=2)
    assert [steps_of(file) for file in tmp_path.iterdir()] == [STEPS] * 3


def test_lists_and_records_in_a_cell_are_spread_out(tmp_path):
    records = [
        {"obs": {"at": [1, 2]}, "next_obs": {"at": [3, 4]}, "action": 0, "reward": 1, "done": False},
        {"obs": {"at": [3, 4]}, "next_obs": None, "action": 1, "reward": 2, "done": True},
    ]
    write_lines(tmp_path / "log.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "log.parquet")
    assert [steps_of(file) for file in tmp_path.iterdir()] == [
        [([1, 2], 0, 1, [3, 4]), ([3, 4], 1, 2, None)]
    ] * 2


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 234,5", 1234.5),
        ("$1,234.50", 1234.5),
        ("(2.5)", -2.5),
        ("\u22123", -3),
        ("25%", 0.25),
        ("1,5E+3", 1500),
    ],
)
def test_numbers_as_spreadsheets_show_them(tmp_path, text, value):
    (tmp_path / "log.tsv").write_text(f"x\taction\treward\tdone\n{text}\t0\t0\t1\n", encoding="utf-8")
    assert steps_of(tmp_path)[0][0] == [value]


def test_a_file_that_stops_inside_a_row_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text("x,action,reward,done\n1,0,0,\n2,0,1")
    with pytest.raises(InputError, match="line 3: ends after 3 of 4 cells"):
        steps_of(tmp_path)


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
def test_a_damaged_table_gives_a_message_or_a_read(tmp_path, name):
    records = [
        record | {"episode": 2 * n + record["episode"], "action": n % 2}
        for n in range(9)
        for record in RECORDS
    ]
    if name == "log.csv":
        lines = [HEADER, *(record.values() for record in records)]
        (tmp_path / name).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    elif name == "log.jsonl":
        write_lines(tmp_path / name, records)
    else:
        pq.write_table(pa.Table.from_pylist(records), tmp_path / name)
    outcomes = digests_after(corrupt, tmp_path, 40) | digests_after(cut, tmp_path, 20)
    assert len(outcomes) < 20  # most damage is noticed; a changed digit, or a cut between rows, cannot be
