"""Training deletes or replaces only what it wrote itself."""

import shutil

import pytest

import hvd_rl
from hvd_rl.experiments.sweep.attempt import require_own_files
from tests.support.jobs import TINY, metrics_of, train

THEIRS = [
    "tensorboard/events.out.tfevents.1700000000.host.123.0.v2",
    "tensorboard/events.out.tfevents.1700000000.host",
    ".job/my-notes",
    ".notes.partial",
    ".results.1234.partial/table.csv",
    "code/mine.py",
]
AMONG_CHECKPOINTS = [
    "checkpoints/000001/notes.txt",
    "checkpoints/replay/notes.txt",
    "checkpoints/7/model.pt",
    "checkpoints/202401/learner.npz",
]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_other_tools_files_in_a_run_folder_outlast_training_and_pruning(tmp_path):
    plant(tmp_path, THEIRS)
    train(tmp_path, *TINY, "checkpoint.keep=1")
    plant(tmp_path, AMONG_CHECKPOINTS)
    train(tmp_path, *TINY, "checkpoint.keep=1", "train.env_steps=512")
    assert all((tmp_path / name).read_text() == name for name in [*THEIRS, *AMONG_CHECKPOINTS])
    assert [file.name for file in (tmp_path / "checkpoints/000001").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["STOP", "metrics.jsonl", "horovod_timeline.json"])
def test_a_file_of_the_users_with_one_of_our_names_is_refused_and_kept(tmp_path, name):
    plant(tmp_path, [name])
    with pytest.raises(hvd_rl.InputError, match=f"would overwrite its {name}"):
        hvd_rl.train(hvd_rl.load_config("cartpole", TINY), tmp_path, profile=True)
    assert (tmp_path / name).read_text() == name


@pytest.mark.parametrize("name", ["launch.yaml", "failure.json", "output.log"])
def test_a_sweep_takes_over_no_file_that_it_did_not_write(tmp_path, name):
    plant(tmp_path, [name])
    with pytest.raises(hvd_rl.InputError, match=f"{name}: no sweep wrote this"):
        require_own_files(tmp_path)


@pytest.mark.parametrize("change", [[], ["seed=1"]])
def test_a_stopped_run_without_its_checkpoints_keeps_its_policy(tmp_path, change):
    train(tmp_path, *TINY)
    shutil.rmtree(tmp_path / "checkpoints")
    summary = tmp_path / "summary.json"
    summary.write_text(summary.read_text().replace('"finished"', '"stopped"'))
    policy = (tmp_path / "policy.npz").read_bytes()
    with pytest.raises(hvd_rl.InputError, match="holds a trained policy, and no checkpoint"):
        train(tmp_path, *TINY, *change)
    assert (tmp_path / "policy.npz").read_bytes() == policy


def test_continuing_a_finished_run_keeps_its_final_evaluation_at_its_step(tmp_path):
    settings = *TINY, "evaluation.every_env_steps=256"
    first = train(tmp_path, *settings)
    train(tmp_path, *settings, "train.env_steps=768")
    scores = [
        (line["env_steps"], line["eval/return"]) for line in metrics_of(tmp_path) if "eval/return" in line
    ]
    assert [steps for steps, _ in scores] == [256, 512, 768]
    assert scores[0][1] == first["eval_return"]
