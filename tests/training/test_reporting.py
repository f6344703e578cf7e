"""The progress line and the advice, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

import hvd_rl
from hvd_rl import console
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.runs.checkpoints.manifests import Progress
from hvd_rl.training import reporting
from hvd_rl.training.callbacks import Callbacks
from hvd_rl.training.reporting import Reporter


def make_reporter(config, progress):
    coordinator = Coordinator(Ranks(None))
    network = SimpleNamespace(agent=make_agent(config.agent))
    learner = SimpleNamespace(network=network, learning_rate=1, target_copies=0)
    reporter = Reporter(config, progress, learner, coordinator, console.Console(), Callbacks([], coordinator))
    reporter.start(None)
    return reporter


def test_the_time_left_counts_neither_the_warm_up_nor_compiling(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    settings = {"train.env_steps": 15_000, "train.warmup_env_steps": 1000}
    settings |= {"exploration": {"decay_env_steps": 4000, "final_epsilon": 0}}
    progress = Progress()
    reporter = make_reporter(hvd_rl.load_config("cartpole", settings), progress)
    shown = []
    rounds = [(1, 0), (40, 10), (10, 10)]  # the warm-up, the round that compiles, and a usual one
    for seconds, updates in rounds:
        clock.now += seconds
        progress.env_steps += 1000
        progress.updates += updates
        reporter.collected([(progress.env_steps, 21.5, 20, [])])
        if updates:
            reporter.learned(SimpleNamespace(metrics={"loss": 0.25 * updates}, allreduce_seconds=0))
        reporter.log_training()
        reporter.show(lambda done, text: shown.append(text))
    assert not any("left" in text for text in shown[:2])
    assert (
        shown[2]
        == "3,000/15,000 steps  exploring return 21.5  epsilon 0.5  loss 0.25  100 steps/s  0:02:00 left"
    )


@pytest.mark.parametrize(
    ("phase", "cores", "cure"),
    [
        ("allreduce", 2, "Fewer ranks would be faster"),
        ("allreduce", 0.5, "more ranks than cores"),
        ("waiting", 2, "Raise actors.envs"),
        ("waiting", 1, "only more cores would help"),
    ],
)
def test_the_advice_fits_the_ranks_cores(monkeypatch, capsys, phase, cores, cure):
    monkeypatch.setattr(reporting, "core_share", lambda _: cores)
    progress = Progress()
    reporter = make_reporter(hvd_rl.load_config("cartpole"), progress)
    reporter.envs_share_its_core = cores == 1
    reporter.learned(SimpleNamespace(metrics={}, allreduce_seconds=0))
    reporter.spent["learning"] += 30
    reporter.spent[phase] += 20 if phase == "allreduce" else 60
    progress.updates += 1
    reporter.log_training()
    (warning,) = capsys.readouterr().err.splitlines()
    assert "67% of the time" in warning
    assert cure in warning
