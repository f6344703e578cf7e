"""`cluster.replicas` on four mock GPUs, which compute nothing. These check counts and placement."""

import pytest

from tests.mock_gpu import Counts, environment
from tests.mock_gpu.steady_state import steady_state
from tests.programs.own_batch import own
from tests.support.agents import AGENTS, BOX_AGENTS
from tests.support.box_envs import HIGH, LOW, TwoKnobs
from tests.support.jobs import QUICK, run, summary_of, the_error, train_each
from tests.support.logs import write_log

pytestmark = pytest.mark.slow


def test_the_command_trains_on_four_gpus_and_resumes_on_two(tmp_path):
    for stage, (replicas, gpus) in enumerate([(4, 0b1111), (2, 0b0011)], 1):
        settings = *QUICK, f"cluster.replicas={replicas}", f"train.env_steps={1024 * stage}"
        job = run(
            "train", "cartpole", *settings, "--run", tmp_path / "run", env=environment(tmp_path / f"{stage}")
        )
        assert f"{replicas} replicas share each batch, on GPUs" in job.err
        assert "warning" not in job.err
        assert summary_of(tmp_path / "run")["updates"] == 64 * stage - 16
        counts = Counts.read(tmp_path / f"{stage}")
        assert counts.contexts == gpus
        # The mock reads zeros back, so only this shows that the loop ran.
        assert counts.launches > replicas * 48 * 30


def test_an_atari_update_uploads_only_new_frames_and_asks_no_gpu_in_between(tmp_path):
    settings = ["train.env_steps=1024", "train.warmup_env_steps=256", "replay.capacity=4000"]
    (update,) = steady_state(tmp_path / "counts", ("atari", [*settings, "cluster.replicas=4"]))
    assert update["bytes_up"] <= 300_000
    assert 4 * 30 < update["launches"] <= 4 * 100
    assert update["downloads"] <= 1


def test_objectives_statistics_of_the_batch_rollouts_and_own_code_run_too(tmp_path):
    write_log(tmp_path / "log", TwoKnobs(), 30, lambda room, episode, draw: draw.uniform(LOW, HIGH))
    (offline, td3_bc), (online, ppo) = BOX_AGENTS["td3_bc"], AGENTS["ppo"]
    cases = [
        (
            offline,
            [*td3_bc, f"dataset.path={tmp_path / 'log'}", "train.updates=20", "train.batch_size=30"],
            20,
        ),
        (online, [*ppo, "train.env_steps=600", "agent.max_kl=0.1", "actors.policy_device=gpu"], 20),
        ("cartpole", [*QUICK, *own("network", "usual_layers"), "replay.device=cpu"], 48),
        ("cartpole", [*QUICK, *own("loss", "taught", frozen=True), "env.id=MountainCar-v0"], 48),
    ]
    runs = [
        (preset, [*more, "cluster.replicas=4"], tmp_path / str(i))
        for i, (preset, more, _) in enumerate(cases)
    ]
    summaries = train_each(runs, 1, 1500, environment())
    assert [summary["updates"] for summary in summaries] == [updates for *_, updates in cases]


def test_doctor_opens_the_gpus_of_its_replicas(tmp_path):
    job = run("doctor", "--replicas", "3", "--run", tmp_path, env=environment(tmp_path / "counts"), status=1)
    assert "their result was not checked; 3 replicas share each batch, on GPUs" in job.out
    assert Counts.read(tmp_path / "counts").contexts == 0b0111


def test_more_replicas_than_gpus_are_refused(tmp_path):
    job = run(
        "train", "cartpole", *QUICK, "cluster.replicas=8", "--run", tmp_path, env=environment(), status=2
    )
    assert "8 replicas need a device each, and TensorFlow sees 4 GPUs. Use at most 4." in the_error(job)
