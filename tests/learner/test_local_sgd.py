import numpy as np
import pytest

from tests.mock_gpu import Counts, environment
from tests.programs.averaged import SHARES, TARGET_STEP
from tests.support.jobs import QUICK, metrics_of, run, run_script, summary_of, train, train_each

AVERAGED = [*QUICK, "train.sync_period_updates=8", "train.updates_per_env_step=0.2"]


@pytest.fixture(scope="module")
def ranks():
    return run_script("averaged.py", ranks=2)


def group(state, name):
    return np.concatenate([np.ravel(values) for key, values in state.items() if key.startswith(f"{name}/")])


@pytest.mark.slow
def test_ranks_end_a_period_at_the_mean_of_what_each_learns_alone_weighted_by_its_share_of_the_data(ranks):
    first, second = ranks
    for name in ("online", "optimizer_0"):
        alone = [group(rank["alone"], name) for rank in ranks]
        assert np.abs(alone[0] - alone[1]).max() > 1e-3
        np.testing.assert_allclose(group(first["together"], name), np.dot(SHARES, alone), atol=1e-6)
        assert (group(first["together"], name) == group(second["together"], name)).all()
    mean_losses = [rank["alone"]["loss"] / 2 for rank in ranks]
    assert first["together"]["loss"] == pytest.approx(3 * np.dot(SHARES, mean_losses), rel=1e-5)

    # The target network makes the job's three moves at once, and the schedule stands at the job's count.
    online, before = group(first["together"], "online"), group(first["before"], "target")
    for rank in ranks:
        wanted = online + (1 - TARGET_STEP) ** 3 * (before - online)
        np.testing.assert_allclose(group(rank["together"], "target"), wanted, atol=1e-6)
        assert rank["together"]["target_copies"] == 3
        assert rank["rate"] == pytest.approx(1e-3 * (1 - 3 / 100))

        # Each sample's priority returns to where it was drawn.
        wanted = np.reshape(rank["alone"]["priorities"], (4, -1))[:3]
        np.testing.assert_allclose(rank["together"]["priorities"], wanted, rtol=1e-5)

        # What one rank knows, all know at the period's end.
        assert rank["outcomes"] == [[0, False], [3, True]]
        assert rank["fault"] == "the loss on rank 1"


@pytest.mark.slow
def test_a_seed_fixes_the_weights_counts_stay_global_and_the_run_resumes_on_other_rank_counts(tmp_path):
    settings = [*AVERAGED, "optimizer.decay_updates=1000", "replay.prioritized=true"]
    runs = [("cartpole", settings, tmp_path / name) for name in ("first", "second")]
    runs += [("cartpole", [*settings, "train.sync_period_updates=1"], tmp_path / "exact")]
    runs += [
        (
            "cartpole-ppo",
            ["train.env_steps=2048", "train.sync_period_updates=4", "agent.max_kl=1e-4"],
            tmp_path / "ppo",
        )
    ]
    first, second, exact, ppo = train_each(runs, ranks=2)
    assert len({*first["weights_sha256"], *second["weights_sha256"]}) == 1
    assert first["weights_sha256"] != exact["weights_sha256"]
    assert (
        [first[key] for key in ("updates", "target_copies")]
        == [153, 153 // 7]
        == [exact[key] for key in ("updates", "target_copies")]
    )
    assert len(set(ppo["weights_sha256"])) == 1 and ppo["skipped_updates"] > 0

    folder = tmp_path / "first"
    run("train", "cartpole", *settings, "train.env_steps=1536", "--run", folder, ranks=3)
    assert len(set(summary_of(folder)["weights_sha256"])) == 1
    alone = train(folder, *settings, "train.env_steps=2048")
    assert (alone["resumed_from_updates"], alone["updates"], alone["target_copies"]) == (256, 358, 358 // 7)
    for line in metrics_of(folder):
        if "train/learning_rate" in line:
            assert line["train/learning_rate"] == pytest.approx(1e-3 * (1 - line["updates"] / 1000))


@pytest.mark.slow
def test_ranks_average_on_a_mock_gpu_each(tmp_path):
    soft = "agent.target_step=0.1", "replay.prioritized=true"
    run(
        "train",
        "cartpole",
        *AVERAGED,
        *soft,
        "--run",
        tmp_path / "run",
        ranks=2,
        env=environment(tmp_path / "n"),
    )
    counts = Counts.read(tmp_path / "n")
    assert summary_of(tmp_path / "run")["updates"] == 153
    assert counts.contexts == 0b0011 and counts.launches > 153 * 30
