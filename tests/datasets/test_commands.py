"""`inspect` and `convert`."""

import json

import pytest
import typer
from typer.testing import CliRunner

from hvd_rl.cli import convert, inspect
from tests.datasets.samples import SAMPLES, digest_of, expected


def run(module, *words):
    app = typer.Typer()
    app.command()(module.command)
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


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
    assert run(inspect, log, "columns.reward=profit").splitlines()[-9:] == [
        "columns       Ep      episode  matches the usual name `ep`",
        "              action  action   matches the usual name `action`",
        "              profit  reward   set by dataset.columns.reward",
        "              done    done     matches the usual name `done`",
        "              x       feature  left over: it has no other role",
        "grouped by    episode column `Ep` (matches the usual name `ep`)",
        "ordered by    file order (assumed: no column holds steps or times)",
        "rows hold     step (found by the values: the first and last rows of episodes hold no fillers)",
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
