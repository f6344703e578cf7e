"""A run resumes from its own folder: on any number of ranks, and past damaged checkpoints."""

import json
import shutil
import tarfile
from pathlib import Path

import lz4.frame
import numpy as np
import pytest

import hvd_rl
from hvd_rl.runs.array_files import unpack
from hvd_rl.runs.checkpoints import manifests, writing
from tests.runs.mirrors import EVERY_ROUND, snapshot
from tests.support.jobs import (
    PROGRAMS,
    QUICK,
    Job,
    factory,
    metrics_of,
    run,
    run_script,
    summary_of,
    train,
    train_each,
    wait_for,
)
from tests.support.marks import slow


def newest(folder):
    root = folder / "checkpoints"
    return manifests.read_manifest(root, manifests.committed_numbers(root)[0])


def test_a_finished_run_is_kept_continued_or_refused(tmp_path):
    first = train(tmp_path, *QUICK)
    before = snapshot(tmp_path)
    assert train(tmp_path, *QUICK) == first
    with pytest.raises(hvd_rl.InputError, match=r"agent\.gamma: 0\.99 there, 0\.9 now"):
        train(tmp_path, *QUICK, "agent.gamma=0.9", "train.env_steps=2048")
    with pytest.raises(hvd_rl.InputError, match=r"train\.env_steps: .* has already reached 1,024"):
        train(tmp_path, *QUICK, "train.env_steps=512")
    assert snapshot(tmp_path) == before
    longer = train(tmp_path, *QUICK, "train.env_steps=2048", "evaluation.episodes=3")
    assert (longer["resumed_from_updates"], longer["replay_restored"], longer["updates"]) == (48, 1024, 112)
    steps = [line["env_steps"] for line in metrics_of(tmp_path)]
    assert steps == sorted(steps)


def test_a_folder_of_the_users_own_is_not_overwritten_and_a_refusal_leaves_no_folder(tmp_path):
    (tmp_path / "config.yaml").write_text("extends: cartpole\n")
    with pytest.raises(hvd_rl.InputError, match=r"would overwrite its config\.yaml"):
        train(tmp_path, *QUICK)
    assert (tmp_path / "config.yaml").read_text() == "extends: cartpole\n"
    with pytest.raises(hvd_rl.InputError, match="Did you mean CartPole-v1"):
        train(tmp_path / "new/run", "env.id=CartPol-v1")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("prioritized", "counts"), [(True, (1, 3)), slow(True, (1, 2)), slow(False, (1, 2, 3))]
)
def test_a_run_stopped_on_two_ranks_comes_back_whole_on_any_number(tmp_path, prioritized, counts):
    settings = [
        *QUICK,
        *factory("Counting", endings=[[5, True], [9, False]]),
        "actors.envs=5",
        "env.frame_stack=2",
    ]
    settings += ["replay.capacity=301", "train.env_steps=150_000", f"replay.prioritized={prioritized}"]
    with Job("train", "cartpole", *settings, "--run", tmp_path / "2", ranks=2) as job:
        log = tmp_path / "2/metrics.jsonl"
        wait_for(lambda: log.exists() and log.read_text())
        with pytest.raises(hvd_rl.InputError, match="another job is running"):
            train(tmp_path / "2", *settings)
        (tmp_path / "2/STOP").touch()
        job.finish()
    stopped = summary_of(tmp_path / "2")
    assert (stopped["status"], len(set(stopped["weights_sha256"]))) == ("stopped", 1)
    held = {}
    for ranks in counts:
        copy = shutil.copytree(tmp_path / "2", tmp_path / f"on {ranks}")
        held[ranks] = run_script("resumed_replay.py", json.dumps(settings), copy, ranks=ranks)
        assert held[ranks]["progress"] == [stopped["env_steps"], stopped["updates"]]
        assert held[ranks]["weights"] == stopped["weights_sha256"][0]
        assert held[ranks] == held[1]
    assert len(held[1]["transitions"]) == sum(stopped["transitions"]) > 200
    for _, _, observation, action, reward, next_observation, _ in held[1]["transitions"]:
        assert (reward, next_observation) == (
            10 * observation[1] + observation[2] + (action - 1) / 4,
            [*observation[:2], observation[2] + 1],
        )
    assert (len({row[-1] for row in held[1]["transitions"]}) > 10) == prioritized


@pytest.mark.slow
def test_without_a_shared_folder_each_rank_restores_what_it_can_see(tmp_path):
    settings = [*QUICK, "train.warmup_env_steps=900"]

    def until(steps):
        return [["cartpole", [*settings, f"train.env_steps={steps}"], tmp_path / "host{rank}"]]

    first = train_each(until(1024), 2)[0]
    assert train_each(until(1152), 2)[0]["replay_restored"] == 1024
    shutil.rmtree(tmp_path / "host0")  # rank 0's machine is replaced
    job = run(PROGRAMS / "train_each.py", json.dumps(until(2048), default=str), ranks=2, program="python")
    assert "576 of the replay's 1,152 transitions are missing" in job.err
    assert "Updates pause for 324 steps" in job.err
    last = summary_of(tmp_path / "host0")
    assert (last["resumed_from_updates"], last["replay_restored"]) == (first["updates"] + 8, 576)
    assert (last["skipped_updates"], last["updates"]) == (16, 71 - 16)
    assert len(set(last["weights_sha256"])) == 1


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, *EVERY_ROUND, "checkpoint.keep=4")
    return folder


@pytest.mark.parametrize(
    ("victim", "damage"),
    [
        *[slow("manifest", "truncate"), ("learner", "flip"), slow("replay", "flip")],
        *[slow("manifest", "flip"), slow("learner", "truncate"), slow("replay", "truncate")],
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished, tmp_path, capsys, victim, damage):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    last = newest(tmp_path)
    root = tmp_path / "checkpoints"
    assert len(manifests.committed_numbers(root)) == 4
    names = {"manifest": f"{last.number:06d}/manifest.json", "learner": last.learner["file"]}
    file = root / names.get(victim, last.replay[-1]["file"])
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data[: len(data) // 2] if damage == "truncate" else data)
    # The last rows are in the three newest checkpoints: those of the last two rounds, and the final one.
    taken = last.number - (3 if victim == "replay" else 1)
    expected = manifests.read_manifest(root, taken)
    summary = train(tmp_path, *QUICK, "train.env_steps=1152")
    output = capsys.readouterr().err
    assert f"Checkpoint {last.number} is damaged" in output
    assert f"resumed from checkpoints/{taken:06d}" in output
    assert summary["resumed_from_updates"] == expected.progress.updates
    assert summary["replay_restored"] == expected.progress.env_steps
    assert summary["updates"] == 56


def test_with_every_checkpoint_damaged_nothing_is_touched(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("checkpoints/*/learner.npz"):
        file.write_bytes(b"")
    before = snapshot(tmp_path)
    with pytest.raises(hvd_rl.InputError, match="every checkpoint is damaged"):
        train(tmp_path, *QUICK, "train.env_steps=2048")
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_each_row_is_written_once_and_old_rows_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SPILL_BYTES", 5000)
    summary = train(tmp_path, *QUICK, "replay.capacity=600", "train.env_steps=4096", "checkpoint.keep=1")
    files = list(tmp_path.glob("checkpoints/replay/*"))
    rows = sum(len(unpack(lz4.frame.decompress(file.read_bytes()))["kind"]) for file in files)
    assert len(files) > 1
    assert 600 <= rows < 900
    again = train(tmp_path, *QUICK, "replay.capacity=600", "train.env_steps=4097")
    assert again["replay_restored"] == summary["transitions"][0]


def test_a_stop_that_is_killed_while_writing_the_replay_keeps_the_learner(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def killed(self):
            raise KeyboardInterrupt

        patch.setattr(writing.Checkpoints, "spill", killed)
        train(tmp_path, *QUICK, "train.env_steps=1_000_000", "train.max_seconds=4")
    progress = vars(newest(tmp_path).progress)
    summary = train(tmp_path, *QUICK, f"train.env_steps={progress['env_steps'] + 512}")
    assert (summary["resumed_from_updates"], summary["replay_restored"]) == (progress["updates"], 0)


def test_a_run_of_format_version_1_opens_and_goes_on(tmp_path):
    with tarfile.open(Path(__file__).parent.parent / "data/run_format_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "run"
    stored = summary_of(folder)
    observations = np.array([[0.1, -0.2, 0.03, 0.4]])
    assert hvd_rl.load_policy(folder).q_values(observations)[0] == pytest.approx(
        [0.8356052, -0.03875367], rel=1e-4
    )
    summary = hvd_rl.train(hvd_rl.load_config(folder / "config.yaml", ["train.env_steps=1152"]), folder)
    assert (summary["resumed_from_updates"], summary["replay_restored"]) == (stored["updates"], 1024)
    assert (stored["world_size"], summary["status"], summary["updates"]) == (2, "finished", 56)
