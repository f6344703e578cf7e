"""`convert`, `record` and `export`, killed while they write."""

import signal
import time

import numpy as np
import pytest

import hvd_rl
from tests.support.jobs import QUICK, Job, run, train, wait_for

STEPS = 1500


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    steps = np.arange(STEPS)
    np.savez(folder / "log.npz", obs=steps * 1.0, actions=steps % 2, rewards=steps, terminals=steps >= 0)
    return folder


def arguments(command, sources, out):
    if command == "convert":
        return "convert", sources / "log.npz", out
    if not (sources / "run").exists():
        train(sources / "run", *QUICK)
    if command == "record":
        return "record", sources / "run", out, "--steps", STEPS
    return "export", sources / "run", out


def require_whole(command, out):
    if command != "export":
        assert len(list(hvd_rl.open_dataset(out).transitions())) == STEPS
    elif out.suffix == ".onnx":
        import onnx

        onnx.checker.check_model(out)
        assert out.with_suffix(".onnx.json").read_text().endswith("}\n")
    else:
        import tensorflow as tf

        assert "action" in tf.saved_model.load(str(out)).signatures["serving_default"].structured_outputs


def case(command, name, ending, delay):
    """Returns the parameters of a test. Only one of them runs in the quick suite."""
    is_quick = (command, ending, delay) == ("convert", signal.SIGKILL, 0)
    return pytest.param(command, name, ending, delay, marks=[] if is_quick else [pytest.mark.slow])


CASES = [
    case(command, name, ending, delay)
    for command, name in [("convert", "out"), ("record", "out"), ("export", "out"), ("export", "out.onnx")]
    for ending in (signal.SIGTERM, signal.SIGKILL)
    for delay in (0, 0.3, 3)
]


@pytest.mark.parametrize(("command", "name", "ending", "delay"), CASES)
def test_a_kill_leaves_a_whole_output_or_none_and_the_command_works_again(
    tmp_path, sources, command, name, ending, delay
):
    """`delay` counts from the moment that the command begins to write."""
    out = tmp_path / name
    words = arguments(command, sources, out)
    with Job(*words) as job:
        wait_for(lambda: any(tmp_path.iterdir()))
        time.sleep(delay)
        job.process.send_signal(ending)
        assert job.process.wait(60) in (0, -ending)
    if ending == signal.SIGTERM:
        assert not list(tmp_path.glob(".*"))
    if not out.exists():
        run(*words)
        assert not list(tmp_path.glob(".*"))
    require_whole(command, out)
