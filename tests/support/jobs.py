"""Runs the installed command as a user would, alone or under the real horovodrun."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

import hvd_rl

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[2]
SUPPORT = Path(__file__).resolve().parent
PROGRAMS = ROOT / "tests" / "programs"
# A CartPole run of a second or two.
QUICK = [
    *(
        "train.env_steps=1024",
        "train.warmup_env_steps=256",
        "train.round_env_steps=128",
        "train.batch_size=32",
    ),
    *("actors.envs=4", "agent.hidden_units=[16]", "evaluation.episodes=2", "agent.target_period_updates=7"),
]
# Collects 256 steps and learns nothing, so nothing is compiled but the policy.
TINY = [*QUICK, "train.env_steps=256", "train.warmup_env_steps=1024"]
# With these, the penalty of the env `Faulty` makes the loss infinite.
OVERFLOWING = [f"agent.loss={SUPPORT / 'own_code.py'}:overflowing", "agent.fit_units=false"]


def factory(name, **kwargs):
    return [
        f"env.factory={SUPPORT / 'envs.py'}:{name}",
        f"env.kwargs={json.dumps(kwargs)}",
        "actors.processes=1",
    ]


def train(run, *overrides, preset="cartpole", **options):
    """In this process, which saves importing TensorFlow again."""
    return hvd_rl.train(hvd_rl.load_config(preset, overrides), run, **options)


def summary_of(run):
    return json.loads((Path(run) / "summary.json").read_text())


def metrics_of(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


class Job(contextlib.AbstractContextManager):
    """A running command. Its processes are known by a mark in their environment."""

    def __init__(self, *arguments, ranks=1, program="hvd-rl", env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        launcher = [BIN / "horovodrun", "-np", ranks] if ranks > 1 else []
        self.process = subprocess.Popen(
            list(map(str, [*launcher, BIN / program, *arguments])),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=cwd,
            env=os.environ | {"JOB_MARK": self._mark, "PYTHONPATH": str(ROOT)} | (env or {}),
            start_new_session=True,
        )

    def finish(self, seconds=300):
        self.out, self.err = self.process.communicate(timeout=seconds)
        self.status = self.process.returncode
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("JOB_MARK") == self._mark and process.status() != "zombie":
                    found.append(process)
        return found

    def actors(self):
        return self._those(lambda process: "# hvd_rl actor" in " ".join(process.cmdline()))

    def rank(self, number):
        return self._those(lambda process: process.environ().get("HOROVOD_RANK") == str(number))[0]

    def _those(self, condition):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * condition(process)
        return found

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def run(*arguments, status=0, seconds=300, **options):
    with Job(*arguments, **options) as job:
        assert job.finish(seconds).status == status, job.err
        return job


def run_script(name, *arguments, ranks, seconds=600, env=None):
    """Runs a script of tests/programs. Returns what its rank 0 gave to `hand_over`."""
    with tempfile.NamedTemporaryFile() as result:
        env = {"RESULT_FILE": result.name} | (env or {})
        run(PROGRAMS / name, *arguments, ranks=ranks, program="python", seconds=seconds, env=env)
        return json.load(result)


def the_error(job):
    """The one message that a failed job showed."""
    assert job.err.count("error: ") == 1, job.err
    return job.err[job.err.index("error: ") :]


def train_each(runs, ranks, seconds=600, env=None):
    if ranks == 1 and not env:
        return [train(folder, *overrides, preset=preset) for preset, overrides, folder in runs]
    return run_script("train_each.py", json.dumps(runs, default=str), ranks=ranks, seconds=seconds, env=env)
