"""`inspect`, `convert` and `predict`."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from hvd_rl import InputError
from hvd_rl.cli import convert, inspect, predict
from hvd_rl.serving import policy as saved_policy
from hvd_rl.serving.predict import annotate_table
from hvd_rl.specs.spaces import ActionSpec, Feature, Field, ObservationSpec, TaskSpec
from tests.datasets.samples import SAMPLES, digest_of, expected

TASK = TaskSpec(
    ObservationSpec((Field((), (3,), "float32"),), (Feature("stock"), Feature("shop", ("a", "b")))),
    ActionSpec(2, labels=("hold", "=order")),
)


def run(module, *words):
    app = typer.Typer()
    app.command()(module.command)
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def policy(observations, mask=None):
    """Holding is worth the stock, and ordering is worth 2.5 in shop b."""
    q_values = observations[:, [0, 2]] * np.float32([1, 2.5])
    return TASK.action.env_values(q_values.argmax(1)), q_values


def test_inspect_reports_what_the_env_logged():
    name = "d4rl_hdf5_shaped_nonext"
    summary, truth = json.loads(run(inspect, SAMPLES / name, "--json")), expected(name)["recoverable"]
    assert (summary["transitions"], summary["action_counts"]) == (
        truth["transitions"],
        truth["action_counts"],
    )
    assert summary["reward"]["sum"] == pytest.approx(truth["reward_sum"])
    assert "rows dropped  5: the step did not end the task" in run(inspect, SAMPLES / name)


def test_inspect_shows_each_role_with_its_evidence(table):
    log = table("Ep,x,action,profit,done / 1,0.5,0,5,0 / 1,0.7,1,6,1")
    assert run(inspect, log, "columns.reward=profit").splitlines()[-8:] == [
        "columns       Ep      episode  matches the usual name `ep`",
        "              action  action   matches the usual name `action`",
        "              profit  reward   set by dataset.columns.reward",
        "              done    done     matches the usual name `done`",
        "              x       feature  left over: it has no other role",
        "grouped by    episode column `Ep` (matches the usual name `ep`)",
        "ordered by    file order (assumed: no column holds steps or times)",
        "ends          one flag `done` (matches the usual name `done`)",
    ]
    (schema,) = json.loads(run(inspect, log, "columns.reward=profit", "--json"))["schemas"]
    assert schema["columns"][3] == {
        "name": "profit",
        "role": "reward",
        "evidence": {"basis": "setting", "detail": "dataset.columns.reward"},
    }
    assert schema["ends"] == {
        "answer": "one_flag",
        "columns": ["done"],
        "evidence": {"basis": "usual_name", "detail": "done"},
    }


def test_inspect_takes_reading_options(tmp_path):
    (tmp_path / "log.csv").write_text('x,action,profit,done\n1,0,"1,250",1\n')
    assert "sum 1.25" in run(inspect, tmp_path / "log.csv", "columns.reward=profit", "dataset.decimal=,")


@pytest.mark.parametrize("name", ["dopamine_pong_dqnreplay", "minari_hdf5_shaped_dict", "sb3_cartpole"])
def test_convert_keeps_every_transition(tmp_path, name):
    truth = expected(name)["recoverable"]
    assert f"Wrote {truth['transitions']:,} transitions" in run(convert, SAMPLES / name, tmp_path / "out")
    assert digest_of(tmp_path / "out") == truth["digest"]


def test_predict_matches_features_by_name_and_keeps_the_dialect(tmp_path, monkeypatch):
    loaded = SimpleNamespace(
        task=TASK,
        columns=None,
        has_memory=False,
        has_q_values=True,
        act=lambda x, mask: policy(x)[0],
        q_values=lambda x: policy(x)[1],
    )
    monkeypatch.setattr(saved_policy, "load_policy", lambda run, best, trust_code: loaded)
    (tmp_path / "in.csv").write_text("Today\nShop;action;STOCK\nb;hold;-1,5\na;hold;3\n")
    assert "Wrote 2 rows" in run(predict, tmp_path, tmp_path / "in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "Shop;action;STOCK;predicted_action;q_hold;q_=order",
        "b;hold;-1,5;'=order;-1,5;2,5",
        "a;hold;3;hold;3,0;0,0",
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"])
def test_text_cannot_become_a_formula(tmp_path, text):
    (tmp_path / "in.jsonl").write_text(json.dumps({"stock": -1, "shop": "a", text: text}) + "\n")
    annotate_table(tmp_path / "in.jsonl", tmp_path / "out.csv", TASK, policy)
    header, row = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert (header[2], row[2], row[0]) == (f"'{text}", f"'{text.strip()}", "-1")


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_typed_formats_keep_their_types(tmp_path, suffix):
    record = {"shop": "a", "stock": 4, "tags": [1, 2]}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "in.parquet")
    out = tmp_path / f"out{suffix}"
    annotate_table(tmp_path / "in.parquet", out, TASK, lambda x, mask: (policy(x)[0], None))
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
    with pytest.raises(InputError, match=message):
        annotate_table(tmp_path / "in.csv", tmp_path / out, TASK, policy)
    assert [file.read_text() for file in tmp_path.iterdir()] == [text]
