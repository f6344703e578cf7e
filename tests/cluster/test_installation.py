"""Installs the package as a user would, into a new virtualenv, and runs it away from the checkout."""

import json
import shutil
import sys

import pytest

from hvd_rl.config.cache_folder import cache_folder
from tests.cluster.programs import call, require
from tests.support.jobs import QUICK, ROOT, run, summary_of, the_error

pytestmark = pytest.mark.slow


@pytest.fixture
def source(folder):
    """Returns a repository of the files that git tracks, as they are now."""
    require("git")
    copy = folder / "source"
    for name in call("git", "ls-files", "-z", cwd=ROOT).strip("\0").split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "Copy"]):
        call("git", *step, cwd=copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_trains_alone_and_then_on_two_ranks(folder, source, origin):
    call(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        call(programs / "pip", "wheel", "--no-deps", "-w", folder, source, seconds=600)
        (requirement,) = folder.glob("hvd_rl-*.whl")
    call(programs / "pip", "install", "--no-compile", requirement, seconds=3600)
    shutil.rmtree(source)

    def user(program, *arguments, **options):
        env = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "", "PATH": f"{programs}:/usr/bin:/bin"}
        return run(*arguments, program=programs / program, env=env, cwd=folder, **options)

    assert str(folder) in user("python", "-c", "import hvd_rl; print(hvd_rl.__file__)").out
    user("hvd-rl", "train", "cartpole", *QUICK)
    alone = summary_of(folder / "runs/cartpole")
    assert (alone["status"], alone["world_size"]) == ("finished", 1)
    assert "horovod" not in alone["versions"]
    as_rank = ["-c", "HOROVOD_RANK=0 HOROVOD_SIZE=2 hvd-rl train cartpole"]
    assert "hvd-rl install-horovod" in the_error(user("/bin/sh", *as_rank, status=2))

    user("hvd-rl", "install-horovod", seconds=7200)
    user("horovodrun", "-np", 2, "hvd-rl", "train", "cartpole", *QUICK, "--run", "two")
    two = summary_of(folder / "two")
    assert (two["status"], two["world_size"]) == ("finished", 2)
    assert two["weights_sha256"][0] == two["weights_sha256"][1]


def test_on_the_tensorflow_of_tpus_replicas_solve_cartpole_without_horovod(folder, source):
    """With plain TensorFlow 2.19.1: the TPU's own library would ask the cloud's metadata address."""
    venv = cache_folder() / "tests" / "tensorflow-2.19"  # kept, because it is large
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/pip", "install", "--no-compile", source, "tensorflow==2.19.1", seconds=3600)

    def user(*arguments, **options):
        env = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
        return run(*arguments, program=venv / "bin/hvd-rl", env=env, cwd=folder, **options)

    user("train", "cartpole", "cluster.replicas=8", "train.stop_at_return=475", "--run", "run", seconds=1800)
    summary = summary_of(folder / "run")
    assert summary["versions"]["tensorflow"] == "2.19.1"
    assert "horovod" not in summary["versions"]
    assert (summary["replicas"], summary["eval_return"] >= 475) == (8, True)
    assert "q_values" in user("export", "run", "model").out
    scored = run("evaluate", folder / "run", "--json")  # under the tests' own TensorFlow
    assert json.loads(scored.out)["eval_return"] >= 475
