"""The template's decisions, with Slurm's commands played by scripts. test_slurm.py has the real ones."""

import json
import subprocess

import pytest

from tests.cluster.programs import write_program
from tests.support.jobs import ROOT

FOR_TIME = {"status": "stopped", "stop_reason": "train.max_seconds is spent", "env_steps": 0, "updates": 70}


@pytest.fixture
def attempt(tmp_path):
    """Returns the template's status, what it said, and the commands that it ran."""

    def run(earlier=None, written=None, status=0, end="1600"):
        summary = tmp_path / "a run/summary.json"
        calls = tmp_path / "calls"
        summary.parent.mkdir()
        calls.touch()
        if earlier:
            summary.write_text(json.dumps(earlier, indent=2))
        write = f"echo '{json.dumps(written, indent=2)}' >'{summary}';" if written else ""
        for name in ("srun", "scontrol", "ssh", "hvd-rl"):
            effect = f"{write} exit {status}" if name == "srun" else ""
            write_program(tmp_path / name, f'echo {name} "$@" >>{calls}; {effect}')
        write_program(tmp_path / "squeue", f"echo {end}")
        write_program(tmp_path / "date", "echo 1000")
        done = subprocess.run(
            ["bash", ROOT / "scripts/slurm.sbatch", summary.parent, "cartpole", "seed=1"],
            env={"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "42"},
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.returncode, done.stderr, calls.read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("earlier", "written", "status", "requeued"),
    [
        (None, FOR_TIME, 75, True),
        (FOR_TIME, FOR_TIME | {"updates": 140}, 75, True),
        (FOR_TIME, FOR_TIME | {"seconds": 9}, 75, False),
        (FOR_TIME, None, 2, False),
        (None, FOR_TIME | {"stop_reason": "a STOP file"}, 75, False),
        (None, {"status": "failed", "updates": 3}, 1, False),
        ({"status": "finished"}, None, 2, False),
        (FOR_TIME, {"status": "finished", "updates": 99}, 0, False),
    ],
    ids=["first", "again", "no progress", "bad input", "STOP", "failed", "refused when finished", "finished"],
)
def test_only_an_attempt_that_advanced_and_ran_out_of_time_is_requeued(
    attempt, earlier, written, status, requeued
):
    ended, _, (srun, *others) = attempt(earlier, written, status)
    assert "hvd-rl train cartpole seed=1 train.max_seconds=480 --run" in srun  # 600 s left, less the margin
    if requeued:
        assert (ended, others) == (0, ["scontrol requeue 42"])
    else:
        assert (ended, others) == (status, [])


def test_a_job_without_a_wall_time_gets_no_budget(attempt):
    _, _, (srun,) = attempt(written={"status": "finished"}, end="NONE")
    assert "max_seconds" not in srun


def test_a_wall_time_within_the_margin_is_refused(attempt):
    status, said, calls = attempt(end="1060")
    assert (status, calls) == (2, [])
    assert "Raise --time" in said
