"""The example notebook under a real kernel, and the Optuna example."""

import json
import runpy

import pytest

from tests.support.jobs import ROOT, metrics_of, summary_of


@pytest.mark.slow
def test_the_notebook_defines_an_env_trains_plots_and_exports(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # importing envpool sets one that shows nothing
    notebook = nbformat.read(ROOT / "scripts/examples/own_env.ipynb", as_version=4)
    notebook.cells += [nbformat.v4.new_code_cell(notebook.cells[again].source) for again in (1, 3)]
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    _, trained, plotted, acted, _, served, _, repeated = (
        cell.outputs for cell in notebook.cells if cell.cell_type == "code"
    )
    printed = "".join(output.text for output in trained if output.output_type == "stream")
    # A front end shows only what follows a line's last carriage return.
    lines = [line.rpartition("\r")[2] for line in printed.split("\n")]
    (bar,) = (line for line in lines if "% |" in line)
    assert bar.startswith("100% |██████████| 16,000/16,000 steps  exploring return")
    assert "TqdmWarning" not in printed
    # Going straight to the target costs about 20, and waiting about 150.
    assert float(trained[-1].data["text/plain"]) > -35
    assert "image/png" in plotted[-1].data
    assert json.loads(acted[-1].data["text/plain"]) == json.loads(served[-1].data["text/plain"]) == [2, 0]
    assert "is already finished" in repeated[0].text


@pytest.mark.slow
def test_optuna_prunes_a_trial_that_does_not_learn(tmp_path, capsys):
    import optuna

    example = runpy.run_path(str(ROOT / "scripts/examples/tune_with_optuna.py"))
    study = optuna.create_study(
        study_name="cartpole", storage=f"sqlite:///{tmp_path}/study.db", direction="maximize"
    )
    for rate in (1e-3, 2e-3, 1e-5):
        study.enqueue_trial({"learning_rate": rate, "n_step": 5})
    example["main"](
        tmp_path, 3, ["train.env_steps=8192", "evaluation.every_env_steps=4096", "actors.processes=1"]
    )
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "PRUNED"]
    assert summary_of(tmp_path / "trial-2")["env_steps"] == 4096
    returns = [line["eval/return"] for line in metrics_of(tmp_path / "trial-0") if "eval/return" in line]
    assert study.trials[0].value == pytest.approx(sum(returns) / 2)
    assert "best: trial" in capsys.readouterr().out
