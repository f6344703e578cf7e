"""Installs the lowest version of every dependency that setup.py allows, and runs other tests on those."""

import json
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from hvd_rl.config.cache_folder import cache_folder
from tests.cluster.programs import call
from tests.support.jobs import ROOT

pytestmark = pytest.mark.slow
UV_PIP = [sys.executable, "-m", "uv", "pip"]
EXTRAS = ["atari", "minatar", "box2d", "onnx", "mujoco", "s3", "hf", "excel", "mlflow", "wandb", "video"]
TEST_TOOLS = [
    "pytest",
    "hypothesis",
    "pandas",
    "polars",
    "moto[s3]",
    "flask",
    "flask-cors",
    "minigrid",
    "popgym",
]
TESTS = [
    "datasets",
    "envs",
    "config",
    "actors/test_vector_envs.py",
    "storage/test_hub.py",
    "networks/test_xla_cache.py",  # it relies on TensorFlow's private names
]


@pytest.fixture(scope="module")
def venv():
    """Returns a virtualenv with the lowest direct dependencies and the newest of theirs, as pip could leave them."""
    folder = cache_folder() / "tests" / "lowest"  # kept, because it is large
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    python = ["--python", folder / "bin/python"]
    pins = folder / "pins.txt"
    extras = [f"--extra={extra}" for extra in EXTRAS]
    lowest = ["--resolution=lowest-direct", "--upgrade"]
    call(*UV_PIP, "compile", *python, *lowest, *extras, ROOT / "setup.py", "-o", pins, seconds=900)
    call(*UV_PIP, "install", *python, "--exact", "-r", pins, "-e", ROOT, *TEST_TOOLS, seconds=3600)
    return folder


def test_every_dependency_has_a_floor_and_is_installed_at_it(venv):
    listed = json.loads(call(*UV_PIP, "list", "--python", venv / "bin/python", "--format=json"))
    installed = {canonicalize_name(package["name"]): Version(package["version"]) for package in listed}
    (package,) = metadata.distributions(name="hvd_rl", path=[str(next(venv.glob("lib/*/site-packages")))])
    floors = {}
    for requirement in map(Requirement, package.requires):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in EXTRAS):
            bounds = [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
            floors.setdefault(canonicalize_name(requirement.name), max(bounds, default=None))
    assert floors == {name: installed[name] for name in floors}


def test_the_readers_and_envs_tests_pass_on_the_lowest_versions(venv):
    pytest_there = [venv / "bin/python", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    call(*pytest_there, *(ROOT / "tests" / name for name in TESTS), cwd=ROOT, seconds=3600)
