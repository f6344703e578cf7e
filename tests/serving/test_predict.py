import csv
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hvd_rl
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.tables.loading import load_table
from hvd_rl.serving.predict import annotate_table
from hvd_rl.specs.spaces import ActionSpec, Feature, Field, ObservationSpec, TaskSpec
from tests.experiments.made_up import reader_of

TASK = TaskSpec(
    ObservationSpec((Field((), (3,), "float32"),), (Feature("stock"), Feature("shop", ("a", "b")))),
    ActionSpec(2, labels=("hold", "=order")),
)


def policy(observations, mask=None):
    """Holding is worth the stock, and ordering is worth 2.5 in shop b."""
    q_values = observations[:, [0, 2]] * np.float32([1, 2.5])
    return TASK.action.env_values(q_values.argmax(1)), q_values


def predict_into(out, actions):
    (source := out.with_name("today.csv")).write_text("level\n1\n2\n")
    task = TaskSpec(ObservationSpec((Field((), (1,), "float32"),), (Feature("level"),)), ActionSpec(actions))
    return annotate_table(
        source, out, reader_of(task), lambda rows, mask: (np.zeros(2, int), np.ones((2, actions)))
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_predictions_replace_earlier_ones_also_of_another_policy(tmp_path, suffix):
    out = tmp_path / f"out.{suffix}"
    predict_into(out, 2)
    assert predict_into(out, 3) == 2
    assert b"q_2" in out.read_bytes()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_a_workbook_gets_its_predictions_in_every_format(tmp_path, suffix):
    book, out = openpyxl.Workbook(), tmp_path / f"out.{suffix}"
    for row in ["level"], [1.5], [2.25]:
        book.active.append(row)
    book.save(tmp_path / "today.xlsx")
    task = TaskSpec(ObservationSpec((Field((), (1,), "float32"),), (Feature("level"),)), ActionSpec(9))
    annotate_table(
        tmp_path / "today.xlsx",
        out,
        reader_of(task),
        lambda rows, mask: ((4 * rows[:, 0] - 1).astype(int), None),
    )
    written = load_table(out, ReadingSettings(), {"level"})
    assert [written.column(name).to_pylist() for name in written.names] == [["1.5", "2.25"], ["5", "8"]]


@pytest.mark.parametrize(
    "text",
    [
        "episode,level,action,reward\n0,1,0,5\n",
        "my notes",
        "sku,action,q_0,q_1\n1,2,3,4\n",
        "level,note,action,q_1\n1,2,3,4\n",
    ],
)
def test_predictions_replace_no_other_file(tmp_path, text):
    (out := tmp_path / "log.csv").write_text(text)
    with pytest.raises(hvd_rl.InputError, match="holds no predictions"):
        predict_into(out, 2)
    assert out.read_text() == text


def test_predict_matches_features_by_name_and_keeps_the_dialect(tmp_path):
    (tmp_path / "in.csv").write_text("Today\nShop;action;STOCK\nb;hold;-1,5\na;hold;3\n")
    assert annotate_table(tmp_path / "in.csv", tmp_path / "out.csv", reader_of(TASK), policy) == 2
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "Shop;action;STOCK;predicted_action;q_hold;q_=order",
        "b;hold;-1,5;'=order;-1,5;2,5",
        "a;hold;3;hold;3,0;0,0",
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"])
def test_text_cannot_become_a_formula(tmp_path, text):
    (tmp_path / "in.jsonl").write_text(json.dumps({"stock": -1, "shop": "a", text: text}) + "\n")
    annotate_table(tmp_path / "in.jsonl", tmp_path / "out.csv", reader_of(TASK), policy)
    header, row = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert (header[2], row[2], row[0]) == (f"'{text}", f"'{text.strip()}", "-1")


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_typed_formats_keep_their_types(tmp_path, suffix):
    record = {"shop": "a", "stock": 4, "tags": [1, 2]}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "in.parquet")
    out = tmp_path / f"out{suffix}"
    annotate_table(tmp_path / "in.parquet", out, reader_of(TASK), lambda x, mask: (policy(x)[0], None))
    written = pq.read_table(out).to_pylist()[0] if suffix == ".parquet" else json.loads(out.read_text())
    assert written == record | {"action": "hold"}


@pytest.mark.parametrize(
    ("text", "out", "message"),
    [
        ("stock,shop\n1,a\n", "in.csv", "is the table that is being read"),
        ("stock,shop\n1,a\n", "out.xlsx", "name ends in"),
        ("stok,shop\n1,a\n", "out.csv", "no column `stock`. Did you mean stok"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(tmp_path, text, out, message):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(hvd_rl.InputError, match=message):
        annotate_table(tmp_path / "in.csv", tmp_path / out, reader_of(TASK), policy)
    assert [file.read_text() for file in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize("brought_in", [[], ["gift"]])
def test_predictions_with_their_rewards_are_a_log_of_the_same_features_and_actions(tmp_path, brought_in):
    stock = np.random.default_rng(0).uniform(0, 5, 200).round(2)
    rows = [f"{level},{'ab'[row % 2]}" for row, level in enumerate(stock)]
    (tmp_path / "in.csv").write_text("\n".join(["stock,shop", *rows, "0,b"]))
    annotate_table(
        tmp_path / "in.csv", tmp_path / "out.csv", reader_of(TASK), lambda x, _: policy(x - [2, 0, 0])
    )
    header, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert "'=order" in lines[-1]
    lines += [f"1,a,{action},0,0" for action in brought_in]
    rewarded = [f"{line},{row % 7}" for row, line in enumerate(lines)]
    (tmp_path / "log.csv").write_text("\n".join([f"{header},reward", *rewarded]))
    log = hvd_rl.open_dataset(tmp_path / "log.csv", one_step=True)
    assert [feature.name for feature in log.observation_spec.features] == ["stock", "shop"]
    assert log.action_spec.labels == ("=order", *brought_in, "hold")
