"""`actors.python`, on a real virtualenv that holds only NumPy, Gymnasium and a simulator."""

import json
import venv
from importlib import metadata

import pytest

from hvd_rl import InputError, load_config
from hvd_rl.ops.check_env import check_env
from tests.support.jobs import QUICK, metrics_of, run, train

SIMULATOR = """
import importlib.util
import gymnasium as gym

class Lonely(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        visible = [name for name in ("tensorflow", "pydantic", "psutil") if importlib.util.find_spec(name)]
        return *super().step(action)[:4], {"visible": len(visible)}
"""
PACKAGES = ("numpy", "gymnasium", "cloudpickle", "farama-notifications", "typing-extensions")


def virtualenv(folder, packages):
    """Links the packages in, so that nothing is downloaded."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for package in map(metadata.distribution, packages):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(package.locate_file(name))
    (site / "lonely.py").write_text(SIMULATOR)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return virtualenv(tmp_path_factory.mktemp("other env"), PACKAGES)


@pytest.mark.slow
def test_training_there_gives_the_weights_of_training_here(python, tmp_path):
    in_other_python = [f"actors.python={python}", "env.factory=lonely:Lonely", "env.info_metrics=[visible]"]
    in_other_python += [
        "agent.fit_units=false",
        "agent.cut_returns=false",
    ]  # as the preset has them for its own env
    summary = train(tmp_path / "there", *QUICK, "actors.processes=1", *in_other_python)
    assert metrics_of(tmp_path / "there")[-1]["eval/info/visible"] == 0
    assert summary["updates"] > 0
    assert (
        summary["weights_sha256"] == train(tmp_path / "here", *QUICK, "actors.processes=1")["weights_sha256"]
    )


def test_check_env_finds_a_simulator_that_only_that_interpreter_has(python):
    command = ["check-env", "cartpole", "env.factory=lonely:Lonely", "--json", "--seconds", "0.2"]
    assert json.loads(run(*command, f"actors.python={python}").out)["info_keys"] == ["visible"]
    assert "No module named 'lonely'" in run(*command, status=2).err


def test_an_unfit_interpreter_is_refused_with_the_cause(tmp_path):
    bare = virtualenv(tmp_path / "bare", ["numpy"])
    for path, words in [
        (bare, "cannot import NumPy and Gymnasium .No module named 'gymnasium'"),
        (tmp_path / "bare", f"is a folder. Name the interpreter: {bare}"),
        (tmp_path / "absent", "No such file"),
    ]:
        with pytest.raises(InputError, match=f"^actors.python: .*{words}"):
            check_env(load_config("cartpole", [f"actors.python={path}"]), 0.1)
