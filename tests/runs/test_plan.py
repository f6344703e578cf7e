"""What a command means in a folder, decided from plain values."""

from dataclasses import replace
from pathlib import Path

import pytest

import hvd_rl
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.runs.resume.plan import (
    Checkpointed,
    Finished,
    Fresh,
    NeedsCheckpoint,
    Request,
    Resume,
    Sources,
    Spaces,
    StoredRun,
    plan_resume,
)
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

SETTINGS = experiment_settings(hvd_rl.load_config("cartpole"))
SOURCES = Sources({"agent.network": "aaaa"}, "the log", "the start")
SUMMARY = {
    "status": "finished",
    "env_steps": 1000,
    "code": SOURCES.code,
    "dataset_fingerprint": "the log",
    "initial_weights_sha256": "the start",
}
RUN = StoredRun(Path("run"), is_run=True, settings=SETTINGS)
FINISHED = replace(RUN, has_checkpoint=True, has_policy=True, summary=SUMMARY)


def spaces(actions):
    return Spaces(TaskSpec(ObservationSpec((Field((), (4,), "float32"),)), ActionSpec(actions)), 1)


AT_CHECKPOINT = replace(RUN, has_policy=True, checkpoint=Checkpointed(SETTINGS, 500, SOURCES, spaces(2)))


def asking(*overrides, length=1000, allow_changes=False, actions=2, **sources):
    config = hvd_rl.load_config("cartpole", overrides)
    return Request(config, length, allow_changes, replace(SOURCES, **sources), spaces(actions))


@pytest.mark.parametrize(
    ("stored", "request_", "plan"),
    [
        (StoredRun(Path("run")), asking(), Fresh()),
        (RUN, asking("seed=1"), Fresh()),  # its job died before it learned anything
        (replace(RUN, has_best_policy=True), asking(), Fresh()),
        (replace(RUN, has_checkpoint=True), asking(), NeedsCheckpoint()),
        (FINISHED, asking(), Finished(SUMMARY)),
        (FINISHED, asking("evaluation.episodes=3", initial_weights_sha256=None), Finished(SUMMARY)),
        (FINISHED, asking(length=2000), NeedsCheckpoint()),
        (AT_CHECKPOINT, asking("actors.processes=3", length=500), Resume()),
        (
            AT_CHECKPOINT,
            asking("optimizer.learning_rate=0.5", allow_changes=True),
            Resume({"optimizer.learning_rate": (0.001, 0.5)}),
        ),
    ],
)
def test_a_command_that_fits_the_folder_gets_its_plan(stored, request_, plan):
    assert plan_resume(stored, request_) == plan


def test_an_averaged_run_resumes_on_replicas_with_its_period_or_without():
    averaged = experiment_settings(hvd_rl.load_config("cartpole", ["train.sync_period_updates=4"]))
    stored = replace(AT_CHECKPOINT, checkpoint=Checkpointed(averaged, 500, SOURCES, spaces(2)))
    assert plan_resume(stored, asking("cluster.replicas=2", "train.sync_period_updates=4")) == Resume()
    without_period = asking("cluster.replicas=2", allow_changes=True)
    assert plan_resume(stored, without_period) == Resume({"train.sync_period_updates": (4, 1)})


@pytest.mark.parametrize(
    ("stored", "request_", "reason"),
    [
        (
            StoredRun(Path("run"), file_in_the_way="summary.json"),
            asking(),
            "would overwrite its summary.json",
        ),
        (replace(RUN, has_policy=True), asking(), "no checkpoint to resume from"),
        (replace(RUN, has_best_policy=True), asking("seed=1"), "seed: 0 there, 1 now"),
        (FINISHED, asking(length=999), "has already reached 1,000"),
        (FINISHED, asking("optimizer.learning_rate=0.5", allow_changes=True), "would change nothing"),
        (FINISHED, asking(code={"agent.network": "bbbb"}), "another version"),
        (FINISHED, asking(dataset_fingerprint="another"), "is not the data"),
        (FINISHED, asking(initial_weights_sha256="another"), "started from other weights"),
        (replace(FINISHED, has_checkpoint=False), asking(length=2000), "no checkpoint left"),
        (replace(FINISHED, settings_error="config.yaml: damaged"), asking(), "config.yaml: damaged"),
        (AT_CHECKPOINT, asking("optimizer.learning_rate=0.5"), "add --allow-changes"),
        (AT_CHECKPOINT, asking("agent.n_step=2", allow_changes=True), "does not cover agent.n_step"),
        (
            replace(AT_CHECKPOINT, has_policy=False),
            asking("agent.n_step=2", allow_changes=True),
            "does not cover agent.n_step",
        ),
        (
            FINISHED,
            asking("optimizer.learning_rate=0.5", "agent.n_step=2", length=2000),
            "does not cover agent.n_step, only the rest",
        ),
        (AT_CHECKPOINT, asking(length=499), "has already reached 500"),
        (AT_CHECKPOINT, asking(dataset_fingerprint="another"), "is not the data"),
        (AT_CHECKPOINT, asking(actions=3), "spaces have changed"),
        (
            replace(AT_CHECKPOINT, mirror="s3://b/run"),
            asking("seed=1"),
            "s3://b/run holds a different experiment",
        ),
    ],
)
def test_any_other_is_refused_with_the_reason(stored, request_, reason):
    assert reason in plan_resume(stored, request_).reason


def test_an_unfinished_run_goes_on_with_edited_code_only_on_request():
    request = asking(code={"agent.network": "bbbb"})
    assert "add --allow-changes" in plan_resume(AT_CHECKPOINT, request).reason
    plan = plan_resume(AT_CHECKPOINT, replace(request, allow_changes=True))
    assert (plan.changes, plan.changes_env) == ({"agent.network": ("aaaa", "bbbb")}, False)


def test_a_key_that_the_run_lacks_had_its_default_and_another_agents_key_does_not_count():
    settings = {key: value for key, value in SETTINGS.items() if key != "agent.noisy"} | {
        "agent.clip_range": 9
    }
    stored = replace(RUN, checkpoint=Checkpointed(settings))
    assert plan_resume(stored, asking()) == Resume()
    assert "agent.noisy: false there, true now" in plan_resume(stored, asking("agent.noisy=true")).reason
