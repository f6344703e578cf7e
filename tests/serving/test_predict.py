import numpy as np
import openpyxl
import pytest

import hvd_rl
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.tables.loading import load_table
from hvd_rl.serving.predict import annotate_table
from hvd_rl.specs.spaces import ActionSpec, Feature, Field, ObservationSpec, TaskSpec


def predict_into(out, actions):
    (source := out.with_name("today.csv")).write_text("level\n1\n2\n")
    task = TaskSpec(ObservationSpec((Field((), (1,), "float32"),), (Feature("level"),)), ActionSpec(actions))
    return annotate_table(source, out, task, lambda rows, mask: (np.zeros(2, int), np.ones((2, actions))))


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
        tmp_path / "today.xlsx", out, task, lambda rows, mask: ((4 * rows[:, 0] - 1).astype(int), None)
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
