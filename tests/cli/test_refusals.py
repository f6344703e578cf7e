"""What the command line prints, and its exit status, when the input is wrong."""

import json
import subprocess
import sys

import pytest

from tests.support.jobs import QUICK, run, the_error


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["cartpol"], "Did you mean cartpole?"),
        (["cartpole", "env.id=Pendulum-v1"], "continuous actions"),
        (["atari", "replay.capacity=1e12"], "replay.capacity: 1,000,000,000,000 steps need 7,066,000.0 GB"),
        (["offline"], "dataset.path"),
    ],
)
def test_wrong_input_gives_status_2_one_message_and_no_run_folder(tmp_path, arguments, told):
    job = run("train", *arguments, status=2, cwd=tmp_path)
    assert the_error(job) == job.err
    assert told in job.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("override", "told"), [("agent.gama=1", "agent.gamma"), ("actors.envs=1", "among 2 ranks")]
)
def test_two_ranks_show_the_message_once(tmp_path, override, told):
    job = run("train", "cartpole", override, ranks=2, status=1, cwd=tmp_path)
    assert told in the_error(job)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_json_is_alone_on_standard_output_and_the_run_folder_has_the_configs_name(tmp_path):
    summary = json.loads(run("train", "cartpole", *QUICK, "--json", cwd=tmp_path).out)
    assert summary == json.loads((tmp_path / "runs/cartpole/summary.json").read_text())
    assert "is not a run folder" in the_error(run("evaluate", tmp_path, status=2))
    assert "cannot be changed" in the_error(
        run("evaluate", tmp_path / "runs/cartpole", "agent.gamma=0", status=2)
    )


def test_presets_are_listed_without_loading_tensorflow():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hvd_rl", "presets"], capture_output=True, text=True
    )
    assert any(line.startswith("cartpole ") and "CartPole" in line for line in done.stdout.splitlines())
    assert " tensorflow\n" not in done.stderr
    assert " typer\n" in done.stderr
