"""Plants made-up secrets, and searches all that a job writes and the command lines of its own processes."""

import base64
import contextlib
import re
import time

import psutil
import pytest

from tests.support.jobs import TINY, Job, run

pytestmark = pytest.mark.slow

PLANTED = re.compile(rb"FAKE-[A-Z]+-(?:KEY|TOKEN|PASSWORD)")
SIMULATOR = """import gymnasium
import credentials
def make(api_key, database, broker, fail=False):
    assert [api_key[5:], database[21:23], broker[5:], credentials.TOKEN[5:]] == [
        "API-KEY", "DB", "BROKER-TOKEN", "MODULE-TOKEN"
    ]
    if fail:
        raise ConnectionError(f"{database} refused {api_key} and {broker}")
    return gymnasium.make("CartPole-v1", max_episode_steps=5)
"""
CONFIG = """extends: cartpole
env:
  factory: sim.py:make
  kwargs:
    api_key: FAKE-API-KEY
    database: postgresql://me:FAKE-DB-PASSWORD@db.invalid/shop
    broker: ${env:BROKER}
actors.processes: 2
cluster.threads: 1
"""
SCRIPT = """import sys
import gymnasium
import hvd_rl
TOKEN = "FAKE-GLOBAL-TOKEN"
def make():
    assert TOKEN[5:] == "GLOBAL-TOKEN"
    return gymnasium.make("CartPole-v1")
uri = "postgresql://db.invalid/mlflow?user=me&password=FAKE-URI-PASSWORD"  # the backend is none
settings = {"extends": "cartpole", "env.factory": make, "tracking.uri": uri, "actors.processes": 1}
hvd_rl.train(hvd_rl.load_config(settings, sys.argv[2:]), sys.argv[1])
"""
VARIABLES = {"BROKER": "FAKE-BROKER-TOKEN", "UNUSED_API_KEY": "FAKE-UNUSED-KEY"}


def plant(folder):
    """Writes the project, and returns it with the folder for all that jobs write, and their variables."""
    project = folder / "project"
    written = folder / "written"
    project.mkdir()
    written.mkdir()
    credentials = 'TOKEN = "FAKE-MODULE-TOKEN"\n'
    files = {"sim.py": SIMULATOR, "my.yaml": CONFIG, "script.py": SCRIPT, "credentials.py": credentials}
    for name, text in files.items():
        (project / name).write_text(text)
    (project / "credentials.py").chmod(0o600)
    folders = {"XDG_CACHE_HOME": str(written / "cache"), "XDG_CONFIG_HOME": str(written / "settings")}
    return project, written, VARIABLES | folders


def finish_watched(job, status=0):
    """Waits for the job, and returns the command lines of its processes. Neither they nor its output hold a secret."""
    lines = set()
    while job.process.poll() is None:
        for process in job.processes():
            with contextlib.suppress(psutil.Error):
                lines.add(" ".join(process.cmdline()))
        time.sleep(0.1)
    assert job.finish().status == status, job.err
    assert not PLANTED.findall("\n".join([*lines, job.out, job.err]).encode())
    return "\n".join(lines)


def files_with_secrets(*folders):
    found = []
    for file in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        data = file.read_bytes()
        if file.name == "from_python.py":
            data += base64.b64decode(data.split(b'"""')[3])
        if PLANTED.search(data + bytes(file)):
            found.append(file)
    return found


def assert_only_private_copies(files, runs):
    """The one place for a secret is a run's copy of the private file, which only its owner reads."""
    assert {file.parents[2] for file in files} == set(runs), files
    assert {(file.name, file.stat().st_mode & 0o777) for file in files} == {("credentials.py", 0o600)}


def test_on_one_host_no_secret_is_in_a_run_mirror_tracker_report_cache_or_command_line(folder):
    project, written, variables = plant(folder)
    config = project / "my.yaml"

    def watched(*arguments, status=0, **options):
        with Job(*arguments, env=variables, cwd=written, **options) as job:
            return finish_watched(job, status), job

    mlflow = ["tracking.backend=mlflow", "tracking.uri=mlflow", "checkpoint.mirror=mirror/a"]
    lines, _ = watched("supervise", "hvd-rl", "train", config, "--run", "runs/a", *TINY, *mlflow)
    assert "# hvd_rl actor" in lines
    wandb = ["tracking.backend=wandb", "tracking.uri=offline", "checkpoint.mirror=mirror/b"]
    lines, _ = watched("sweep", config, "--seeds", 1, "--ranks", 2, "--run", "runs/b", *TINY, *wandb)
    assert "launch.yaml" in lines
    watched(project / "script.py", "runs/c", *TINY, "checkpoint.mirror=mirror/c", program="python")
    _, job = watched(
        "sweep", config, "--seeds", 1, "--run", "failed", *TINY, "env.kwargs.fail=true", status=1
    )
    assert "***@db.invalid/shop refused ${env:HVD_RL_ENV_KWARGS_API_KEY} and ${env:BROKER}" in job.err
    watched("report", "runs", "--out", "report.html", "--csv", "report.csv")

    assert (written / "mlflow/mlflow.db").exists()
    assert list(written.glob("runs/b/*/wandb/offline-run-*/*.wandb"))
    assert [file.name for file in written.glob("mirror/[ac]/code/*/*.py")] == ["sim.py"]
    assert_only_private_copies(files_with_secrets(written), [written / "runs/a", written / "runs/b/seed=0"])

    evaluate = ["evaluate", written / "runs/a", "--trust-code"]
    assert "HVD_RL_ENV_KWARGS_API_KEY" in run(*evaluate, env=variables, status=2).err
    variables["HVD_RL_ENV_KWARGS_DATABASE_PASSWORD"] = "FAKE-DB-PASSWORD"
    assert run(*evaluate, "env.kwargs.api_key=FAKE-API-KEY", env=variables).out.startswith("return 5")


def test_on_two_hosts_no_secret_is_in_a_run_mirror_cache_or_command_line(hosts, folder):
    alpha, beta = hosts
    project, written, variables = plant(folder)
    launcher = ["horovodrun", "--start-timeout", 300, "-np", 2, "-H", "alpha:1,beta:1"]
    train = ["hvd-rl", "train", project / "my.yaml", "--run", alpha.local / "run", *TINY]
    with alpha.start(*launcher, *train, f"checkpoint.mirror={written}/mirror", env=variables) as job:
        lines = finish_watched(job)
    assert re.search(r"ssh .*beta", lines)
    assert "# hvd_rl actor" in lines
    assert (written / "mirror/summary.json").exists()
    files = files_with_secrets(written, alpha.disk, beta.disk)
    assert_only_private_copies(files, [alpha.disk / "run", beta.disk / "run"])
