"""SageMaker's conventions, with its folders and variables laid out locally."""

import json
import os
import shutil

import numpy as np
import pytest

import hvd_rl
from hvd_rl.ops.sagemaker import run_job
from hvd_rl.ops.synced_folder import discard_incomplete_upload
from hvd_rl.runs.policy_file import read_policy
from tests.support.jobs import QUICK, ROOT, run, summary_of, train

SETTINGS = dict(word.split("=") for word in QUICK)


@pytest.fixture
def base(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SM_MODEL_DIR", str(tmp_path / "model"))
    return tmp_path


@pytest.fixture(scope="module")
def uploaded(tmp_path_factory):
    """Finished at 1,024 steps, with the checkpoints at 512 and 1,024."""
    folder = tmp_path_factory.mktemp("uploaded")
    train(folder, *QUICK, "train.env_steps=512")
    earlier = (folder / "policy.npz").read_bytes()
    train(folder, *QUICK)
    return folder, earlier


@pytest.mark.slow
def test_a_finished_run_whose_last_upload_is_incomplete_is_trained_to_its_end(base, uploaded, monkeypatch):
    restored = shutil.copytree(uploaded[0], base / "checkpoints")
    (restored / "policy.npz").write_bytes(uploaded[1])
    newest = json.loads((restored / "checkpoints/000002/manifest.json").read_text())["checkpoint"]
    (restored / "checkpoints" / newest["replay"][-1]["file"]).unlink()
    monkeypatch.setenv("SM_HPS", json.dumps({"config": "cartpole", **SETTINGS, "agent.hidden_units": [16]}))
    assert run_job(["--agent.hidden_units", "garbled", "--model_dir", "s3://bucket/model"]) == 0
    summary = summary_of(base / "model")
    assert 0 < summary["resumed_from_updates"] < summary["updates"]
    assert (summary["status"], summary["replay_restored"]) == ("finished", 512)
    assert read_policy(base / "model/policy.npz").digest == summary["weights_sha256"][0]
    assert hvd_rl.load_policy(base / "model").act(np.zeros((3, 4), np.float32)).shape == (3,)
    assert not (base / "model/checkpoints").exists()


def test_a_whole_upload_is_left_as_it_is(uploaded, tmp_path):
    restored = shutil.copytree(uploaded[0], tmp_path / "run")
    files = set(restored.rglob("*"))
    discard_incomplete_upload(restored)
    assert set(restored.rglob("*")) == files


@pytest.mark.parametrize(("left", "afresh"), [("000001", True), ("000002", False)])
def test_only_an_incomplete_first_upload_starts_afresh(uploaded, tmp_path, left, afresh):
    restored = shutil.copytree(uploaded[0], tmp_path / "run")
    for folder in restored.glob("checkpoints/0*"):
        if folder.name == left:
            (folder / "learner.npz").unlink()
        else:
            shutil.rmtree(folder)
    (restored / "summary.json").unlink()
    discard_incomplete_upload(restored)
    assert (restored / "damaged-policy.npz").exists() == afresh
    assert (restored / "checkpoints" / left).exists() != afresh


def test_an_offline_job_takes_the_train_channel_and_the_hyperparameter_file(base, monkeypatch):
    channel = base / "input/data/train"
    channel.mkdir(parents=True)
    rows = (f"{step % 2},{step // 2 % 2},{int(step % 2 == step // 2 % 2)}" for step in range(400))
    (channel / "log.csv").write_text("\n".join(["colour,action,reward", *rows]))
    values = {"config": '"offline-cql"', "dataset.one_step": "true", "train.updates": "300"}
    values |= {"agent.hidden_units": "[16]", "optimizer.learning_rate": "0.01", "sagemaker_region": '"none"'}
    (base / "input/config").mkdir()
    (base / "input/config/hyperparameters.json").write_text(json.dumps(values))
    monkeypatch.setenv("SM_CHANNEL_TRAIN", str(channel))
    assert run_job([]) == 0
    assert hvd_rl.load_policy(base / "model").act({"colour": np.array([0, 1])}).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("words", "env", "reason"),
    [
        (["--config", "cartpole", "--train.batch_siz", "8"], {}, "Did you mean train.batch_size"),
        (["--seed", "1"], {}, "config is missing"),
        (["cartpole"], {}, "expected pairs"),
        ([], {"SM_HPS": "[]"}, "SM_HPS: should hold a JSON object"),
        (["--config", "cartpole"], {"SM_HOSTS": '["algo-1", "algo-2"]'}, "would train alone"),
    ],
)
def test_a_failure_leaves_its_reason(base, words, env, reason):
    run(ROOT / "scripts/sagemaker/train.py", *words, program="python", env=env, status=2)
    assert reason in (base / "output/failure").read_text()
    assert not (base / "model").exists()
