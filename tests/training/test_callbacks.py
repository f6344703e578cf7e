"""Python's hold on a running job: callbacks, train.stop_at_return, and changing a run on purpose."""

import json
import shutil
import threading

import pytest

import hvd_rl
from hvd_rl.runs.policy_file import policy_path, read_policy
from tests.experiments.made_up import command
from tests.support.jobs import QUICK, TINY, metrics_of, run_script, summary_of

# It learns nothing, so nothing is compiled but the policy. Every episode is cut at 5 steps, and scores 5.
SHORT = [*TINY, "train.env_steps=768", "env.max_episode_steps=5", "evaluation.every_env_steps=256"]
SHORT += ["actors.processes=1"]


def train(run, *overrides, **options):
    return hvd_rl.train(hvd_rl.load_config("cartpole", [*SHORT, *overrides]), run, **options)


class Listener:
    def __init__(self, stop_at=None):
        self.lines, self.checkpoints, self.stop_at = [], [], stop_at

    def on_metrics(self, metrics):
        assert "train/epsilon" in metrics and threading.current_thread() is threading.main_thread()
        self.lines.append(dict(metrics))
        metrics.clear()

    def on_evaluation(self, metrics):
        self.lines.append(metrics)
        return metrics["eval/return"] == 5 and metrics["env_steps"] == self.stop_at

    def on_checkpoint(self, path):
        self.checkpoints.append((path.name, (path / "manifest.json").is_file()))


def test_callbacks_hear_every_line_stop_the_job_and_it_resumes(tmp_path):
    first, second = Listener(stop_at=512), Listener()
    summary = train(tmp_path, callbacks=[first, second])
    assert (summary["status"], summary["stop_reason"]) == ("stopped", "the callback Listener.on_evaluation")
    assert (summary["env_steps"], summary["eval_env_steps"], summary["eval_returns"]) == (512, 512, [5, 5])
    assert first.lines == second.lines == metrics_of(tmp_path)
    assert first.checkpoints == [("000001", True)]
    first.stop_at = 768  # the end, where nothing is left to stop
    summary = train(tmp_path, callbacks=[first])
    assert (summary["status"], summary["replay_restored"]) == ("finished", 512)
    assert first.lines == metrics_of(tmp_path)


@pytest.mark.parametrize(
    "error", [ZeroDivisionError("mine"), pytest.param(SystemExit(), marks=pytest.mark.slow)]
)
def test_an_error_in_a_callback_ends_the_job_with_a_checkpoint(error, tmp_path):
    class Broken:
        def on_metrics(self, metrics):
            if metrics["env_steps"] == 384:
                raise error

    with pytest.raises(
        hvd_rl.JobError, match=r"(?s)Broken.on_metrics failed.*raise error.*resumes"
    ) as caught:
        train(tmp_path, callbacks=[Broken()])
    assert caught.value.__cause__ is error
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["eval_env_steps"]) == ("failed", 256)
    manifest = json.loads((tmp_path / "checkpoints/000001/manifest.json").read_text())["checkpoint"]
    assert manifest["progress"]["env_steps"] == manifest["transitions"] == 384


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ([Listener], "is a class"),
        ([print], "none of the methods"),
        ([type("Typo", (), {"on_metrics": print, "on_evaluate": print})()], "Did you mean on_evaluation"),
    ],
)
def test_what_is_no_callback_is_refused_before_anything_is_written(wrong, message, tmp_path):
    with pytest.raises(hvd_rl.InputError, match=message):
        train(tmp_path / "run", callbacks=wrong)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_that_has_reached_its_return_is_done_until_the_goal_is_raised(tmp_path):
    for _ in range(2):
        words = "train", "cartpole", *SHORT, "train.stop_at_return=5", "--run", tmp_path, "--json"
        summary = json.loads(command(*words))  # which wants the exit status 0
        assert (summary["stop_reason"], summary["env_steps"]) == ("train.stop_at_return", 256)
    assert train(tmp_path, "train.stop_at_return=5.5")["status"] == "finished"


@pytest.mark.slow
def test_a_lengthened_run_that_is_stopped_early_still_has_its_evaluation(tmp_path):
    train(tmp_path, "train.env_steps=256")
    stop = type("Stop", (), {"on_metrics": lambda self, metrics: True})()
    summary = train(tmp_path, callbacks=[stop])
    assert (summary["env_steps"], summary["eval_env_steps"], summary["eval_return"]) == (384, 256, 5)


@pytest.mark.slow
def test_a_slow_callback_stops_two_ranks_at_the_first_good_evaluation_and_they_resume(tmp_path):
    stopped, failed, resumed = run_script("stop_when_good.py", tmp_path, ranks=2)
    scores = [line for line in metrics_of(tmp_path) if "eval/return" in line]
    good = next(line for line in scores if line["eval/return"] >= 100)
    assert scores[0] != good
    assert (stopped["status"], stopped["world_size"]) == ("stopped", 2)
    assert (stopped["env_steps"], stopped["eval_return"]) == (good["env_steps"], good["eval/return"])
    assert all("ZeroDivisionError" in text for text in failed)
    assert resumed["status"] == "finished" and resumed["resumed_from_updates"] > stopped["updates"]


@pytest.mark.slow
def test_a_run_goes_on_with_its_replay_at_a_new_rate_when_asked_to(tmp_path):
    def command_of(*overrides):
        return hvd_rl.load_config(
            "cartpole", [*QUICK, "actors.processes=1", "optimizer.schedule=constant", *overrides]
        )

    hvd_rl.train(command_of("train.env_steps=512"), tmp_path)
    before, new = (
        read_policy(policy_path(tmp_path)),
        ["optimizer.learning_rate=1e-7", "exploration.ladder=true"],
    )
    for overrides, allowed, message in [
        (new, False, "add --allow-changes"),
        ([*new, "train.env_steps=512"], True, "Raise train.env_steps above 512"),
        ([*new, "agent.n_step=2"], True, "does not cover agent.n_step.*agent.initial_weights="),
    ]:
        with pytest.raises(hvd_rl.InputError, match=message):
            hvd_rl.train(command_of(*overrides), tmp_path, allow_changes=allowed)
    summary = hvd_rl.train(command_of(*new), tmp_path, allow_changes=True)
    assert (summary["replay_restored"], summary["resumed_from_updates"], summary["updates"]) == (512, 16, 48)
    after = read_policy(policy_path(tmp_path))
    assert (
        0
        < max(abs(a - b).max() for a, b in zip(after.weights.values(), before.weights.values(), strict=True))
        < 32 * 4e-7
    )
    changes = [json.loads(line) for line in (tmp_path / "changes.jsonl").read_text().splitlines()]
    assert [(c["key"], c["old"], c["new"], c["env_steps"]) for c in changes] == [
        ("exploration.ladder", False, True, 512),
        ("optimizer.learning_rate", 1e-3, 1e-7, 512),
    ]
    assert hvd_rl.train(command_of(*new), tmp_path) == summary


@pytest.mark.slow
def test_a_changed_env_forgets_the_best_score_and_a_warm_start_takes_the_best_policy(tmp_path):
    first = tmp_path / "first"
    train(first, "train.stop_at_return=5")
    with pytest.raises(hvd_rl.InputError, match="add --allow-changes"):
        train(first, "env.kwargs.sutton_barto_reward=true")
    assert train(first, "env.kwargs.sutton_barto_reward=true", allow_changes=True)["best_eval_return"] == 0
    train(tmp_path / "other", "seed=1", "train.env_steps=128")
    shutil.copy(policy_path(tmp_path / "other"), policy_path(first, best=True))
    for _ in range(2):  # the second finds the run finished, from those same weights
        summary = train(tmp_path / "warm", f"agent.initial_weights={first}", "agent.initial_policy=best")
        assert summary["weights_sha256"] == [read_policy(policy_path(tmp_path / "other")).digest]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["on_evaluation", "on_checkpoint"])
def test_a_callback_that_fails_at_the_very_end_leaves_one_final_evaluation(method, tmp_path):
    def fail(self, argument):
        raise ValueError("once")

    with pytest.raises(hvd_rl.JobError):
        train(tmp_path, "train.env_steps=256", callbacks=[type("Fails", (), {method: fail})()])
    listener = Listener()
    assert train(tmp_path, "train.env_steps=256", callbacks=[listener])["eval_return"] == 5
    assert [line["env_steps"] for line in metrics_of(tmp_path) if "eval/return" in line] == [256]
    assert listener.lines[-1]["eval/return"] == 5
