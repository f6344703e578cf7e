"""A signal that stops a job ends the script around it too."""

import signal

import pytest

import hvd_rl
from tests.support.jobs import TINY, summary_of
from tests.support.marks import slow


def train_until_sigterm(run, *overrides, then=lambda: None):
    """The signal comes at the first evaluation, which is the final one unless the overrides add others."""

    class Preemption:
        def on_evaluation(self, metrics):
            signal.raise_signal(signal.SIGTERM)
            return then()

    return hvd_rl.train(hvd_rl.load_config("cartpole", [*TINY, *overrides]), run, callbacks=[Preemption()])


@pytest.mark.parametrize(
    ("overrides", "then", "status"),
    [
        (["evaluation.every_env_steps=128"], lambda: None, "stopped"),
        slow(["evaluation.every_env_steps=128"], lambda: True, "stopped"),
        slow([], lambda: None, "finished"),
        slow(["evaluation.every_env_steps=128"], lambda: 1 / 0, "failed"),
    ],
)
def test_sigterm_ends_the_script_however_the_job_ends(tmp_path, capsys, overrides, then, status):
    with pytest.raises(SystemExit) as raised:
        train_until_sigterm(tmp_path, *overrides, then=then)
    assert (raised.value.code, summary_of(tmp_path)["status"]) == (75, status)
    assert list(tmp_path.glob("checkpoints/0*/manifest.json"))
    assert ("ZeroDivisionError" in capsys.readouterr().err) == (status == "failed")


@pytest.mark.slow
def test_a_scripts_own_handler_hears_of_sigterm_after_the_checkpoint(tmp_path):
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append(summary_of(tmp_path)["status"]))
    try:
        summary = train_until_sigterm(tmp_path, "evaluation.every_env_steps=128")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (heard, summary["stop_reason"]) == (["stopped"], "SIGTERM")
