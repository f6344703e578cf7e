"""Real actors: their warnings, and simulators with processes of their own."""

import shutil
import sys

import pytest

from hvd_rl import JobError, load_config
from hvd_rl.ops.check_env import check_env
from hvd_rl.user_code import load_callable
from tests.actors import simulators


def check(name, *overrides, file=simulators.__file__):
    settings = [f"env.factory={file}:{name}", "actors.envs=1", "evaluation.episodes=0", *overrides]
    return check_env(load_config("cartpole", [*settings, "actors.timeout_seconds=10"]), 0.01)


def test_warnings_from_the_start_and_from_later_steps_both_arrive():
    first, second, *_ = check("scaled_tank", "env.info_metrics=[won]")["warnings"]
    assert "that TransformReward has changed" in first and "names won" in second


def test_a_forked_child_can_be_terminated():
    assert check("Forking")["episodes"] >= 1


def test_an_actors_end_is_noticed_though_its_forked_child_lives():
    with pytest.raises(JobError, match="exited with status 7"):
        check("Forking", "env.kwargs.crash=true")


def test_a_spawned_child_can_import_the_factorys_file_and_ends_quietly(tmp_path, capfd):
    file = shutil.copy(simulators.__file__, tmp_path / "my-solver.py")
    assert check("Spawning", file=file)["reward"] == {"min": 42, "max": 42}
    assert capfd.readouterr().err == ""


def test_a_file_never_takes_the_place_of_another_module_or_of_its_own_edit(tmp_path):
    for name in ("wave", "edited_plug_in"):
        for answer in (1, 22):
            (tmp_path / f"{name}.py").write_text(f"def answer(): return {answer}")
            assert load_callable(f"{tmp_path}/{name}.py:answer", "env.factory")() == answer
    assert not hasattr(sys.modules.get("wave"), "answer")
