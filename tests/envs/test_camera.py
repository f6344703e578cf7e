"""Filming runs inside an actor, whose Python may be older than the rank's."""

import warnings

from hvd_rl.envs import camera


def test_filming_needs_only_the_warnings_module_of_python_3_10(tmp_path, monkeypatch):
    catch_warnings = warnings.catch_warnings

    def catch_warnings_of_3_10(*, record=False, module=None):
        return catch_warnings(record=record, module=module)

    recipe = {"factory": "tests.actors.simulators:Planes", "kwargs": {"shape": [8, 9]}}
    with monkeypatch.context() as patch:
        patch.setattr(warnings, "catch_warnings", catch_warnings_of_3_10)
        patch.setenv("SDL_VIDEODRIVER", "dummy")  # so that `filmed_env` leaves neither set
        patch.setenv("SDL_AUDIODRIVER", "dummy")
        env = camera.filmed_env(recipe, str(tmp_path / "reel"), env_index=0)
    env.reset()
    ((_, frame),) = camera.read_reel(tmp_path / "reel")
    assert frame.shape == (8, 9, 3)
