"""What the demo installs, shown by stand-ins for the programs that it calls."""

import shutil
import subprocess

import pytest

from tests.support.jobs import ROOT


@pytest.mark.parametrize(
    ("gpus", "nccl_status", "installed", "builds"),
    [
        ("", 0, ".", [""]),
        ("GPU 0: A100", 0, ".[gpu]", ["--nccl"]),
        ("GPU 0: A100", 2, ".[gpu]", ["--nccl", ""]),
    ],
)
def test_a_host_with_a_gpu_gets_the_gpu_extra_and_nccl_where_it_builds(
    tmp_path, gpus, nccl_status, installed, builds
):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    horovod_sources = ("edits.py", "direct/ops.cc", "launching/shell.py")
    for name in ("setup.py", *(f"hvd_rl/cluster/horovod/{source}" for source in horovod_sources)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    folder = tmp_path / ".venv/bin"
    note = 'echo "${0##*/} $*" >>calls'
    folder.mkdir(parents=True)
    programs = {"nvidia-smi": f"echo '{gpus}'", "python": note, "horovodrun": note}
    for name, text in (programs | {"hvd-rl": f'{note}; [ "$2" != --nccl ] || exit {nccl_status}'}).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    subprocess.run(
        ["bash", "scripts/demo.sh"], cwd=tmp_path, env={"PATH": f"{folder}:/usr/bin:/bin"}, check=True
    )
    calls = (tmp_path / "calls").read_text().splitlines()
    assert [call.split()[-1] for call in calls if "pip install" in call] == [installed]
    options = [
        call.removeprefix("hvd-rl install-horovod").strip() for call in calls if call.startswith("hvd-rl")
    ]
    assert options == builds
    assert calls[-1].startswith("horovodrun -np 2 hvd-rl train cartpole")
