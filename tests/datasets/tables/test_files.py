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

from hvd_rl import InputError, open_dataset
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
        ("\uff11\uff18\uff0e\uff15", 18.5),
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


@pytest.mark.parametrize(
    "text",
    [
        'x, k, action, reward, done\n1, "a, b" , 0, 5\n2, "c", 1, 6, 1,,\n',
        'x  k action reward done\n 1 "a, b"  0 5 0 \n2 c 1 6 1\n',
        'x,k,action,reward,done\n1,"a, b",0,5,0\n# more, later\n\ufeffx,k,action,reward,done\n2,c,1,6,1\x1a',
    ],
)
def test_padded_ragged_and_joined_rows_keep_their_order(tmp_path, text):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    assert steps_of(tmp_path) == [([1, 1, 0], 0, 5, [2, 0, 1]), ([2, 0, 1], 1, 6, None)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-32"])
def test_text_that_looks_like_no_language_keeps_its_letters(tmp_path, encoding):
    (tmp_path / "log.csv").write_text("k,a,r,done\n½¼©®±€,0,0,1\n", encoding=encoding)
    assert open_dataset(tmp_path).observation_spec.features[0].categories == ("½¼©®±€",)


def test_json_keeps_long_ids_and_text_that_looks_like_a_date(tmp_path):
    row = {"day": "2024-01-01", "action": 0, "reward": 0, "done": True}
    write_lines(tmp_path / "log.jsonl", [row | {"episode": 2**64 + n} for n in (1, 2)])
    dataset = open_dataset(tmp_path, columns={"categorical": "day"})
    assert [episode.id for episode in dataset.episodes()] == [2**64 + 1, 2**64 + 2]
    assert dataset.observation_spec.features[0].categories == ("2024-01-01",)


def test_a_float32_action_matches_its_label_however_that_is_spelled(tmp_path):
    columns = {"x": [1], "action": pa.array([0.1], pa.float32()), "reward": [2], "done": [1]}
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    assert steps_of(tmp_path, action_labels=["0.20", "0.10"]) == [([1], "0.10", 2, None)]


@pytest.mark.parametrize("cell", ["a" * 200_000, '"' + "a, b\n" * 40_000 + '"'], ids=["plain", "quoted"])
def test_a_large_cell_in_an_ignored_column_is_no_obstacle(tmp_path, cell):
    (tmp_path / "log.csv").write_text(f"x,note,action,reward,done\n1,{cell},0,5,1\n")
    assert steps_of(tmp_path, columns={"ignore": "note"}) == [([1], 0, 5, None)]


@pytest.mark.parametrize(
    ("name", "start"), [("log.csv.gz", b"x,a,r\n"), ("log.jsonl.gz", b'{"x": 1}\n{"x": "')]
)
def test_an_endless_line_is_refused_at_the_limit(tmp_path, name, start):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"1" * (1 << 20)) * 4000)
    with pytest.raises(InputError, match="line 2: is longer than 64 MiB"):
        steps_of(tmp_path)


def test_an_array_of_records_may_be_one_line_of_any_length(tmp_path):
    record = b'{"x": 1, "a": 0, "r": 2, "done": true}'
    padded = gzip.compress(record + b"," + b" " * (1 << 20))
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(b"[") + padded * 70 + gzip.compress(record + b"]"))
    assert steps_of(tmp_path) == [([1], 0, 2, None)] * 71


@pytest.mark.parametrize("name", ["wide.csv", "list.csv", "list.jsonl", "list.parquet"])
def test_too_many_columns_are_refused(tmp_path, name):
    record = {"action": 0, "reward": 0, "x": [0] * 100_001}
    if name == "wide.csv":
        (tmp_path / name).write_text("action,reward" + ",x" * 99_999 + "\n0,0" + ",0" * 99_999 + "\n")
    elif name == "list.csv":
        (tmp_path / name).write_text(f'action,reward,x\n0,0,"{record["x"]}"\n')
    elif name == "list.jsonl":
        write_lines(tmp_path / name, [record])
    else:
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / name)
    with pytest.raises(InputError, match="more than 100,000 columns"):
        steps_of(tmp_path)
