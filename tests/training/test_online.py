import json
import os

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hvd_rl
from hvd_rl.envs.environments import make_env
from hvd_rl.envs.recipe import EnvRecipe
from tests.support.jobs import QUICK, ROOT, factory, metrics_of, run, summary_of, train, train_each
from tests.support.marks import slow

SMALL = ["agent.hidden_units=[32]", "optimizer.learning_rate=0.01", "actors.envs=2", "evaluation.episodes=4"]
SHORT = [
    *SMALL,
    "train.env_steps=1500",
    "train.warmup_env_steps=200",
    "train.updates_per_env_step=1",
    "train.batch_size=32",
]


def test_cartpole_is_solved_on_two_ranks_and_the_run_folder_is_whole(tmp_path):
    job = run("train", "cartpole", "--run", tmp_path, ranks=2)
    summary, lines = summary_of(tmp_path), metrics_of(tmp_path)
    assert (summary["status"], summary["world_size"], summary["env_steps"]) == ("finished", 2, 60_000)
    assert summary["eval_return"] >= 475
    assert summary["updates"] == (60_000 - 1000) // 16
    assert len(set(summary["weights_sha256"])) == 1
    assert all(line.startswith("[0]<stderr>:") for line in job.err.splitlines()), job.err
    assert "rank 1 on" in job.err
    assert "steps/s" in job.err
    assert all(summary["phase_seconds"][phase] > 0 for phase in ("acting", "sampling", "learning", "waiting"))
    scores = [line["eval/return"] for line in lines if "eval/return" in line]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("eval/return")] == pytest.approx(scores)
    for flags, expected in [([], scores[-1]), (["--best"], max(scores))]:
        result = json.loads(run("evaluate", tmp_path, "--json", *flags).out)
        assert result["eval_return"] == pytest.approx(expected, abs=5)


@pytest.mark.parametrize("several", [2, slow(3)])
def test_the_schedule_is_the_same_on_one_rank_and_on_several(tmp_path, several):
    odd = [
        *QUICK,
        "train.round_env_steps=101",
        "train.updates_per_env_step=0.3",
        "exploration.decay_env_steps=500",
    ]
    logs = []
    for ranks in (1, several):
        folder = tmp_path / str(ranks)
        summary = train_each([["cartpole", odd, folder]], ranks)[0]
        assert (summary["updates"], summary["target_copies"]) == (230, 230 // 7)
        assert summary["weights_sha256"] == [summary["weights_sha256"][0]] * ranks
        assert len(summary["eval_returns"]) == 2
        keys = ("env_steps", "updates", "train/target_copies", "train/epsilon")
        logs.append([[line[key] for key in keys] for line in metrics_of(folder) if "train/epsilon" in line])
    assert logs[0] == logs[1]
    assert {steps: epsilon for steps, _, _, epsilon in logs[0]}[505] == pytest.approx(1 - 0.95 * 249 / 500)


@pytest.mark.slow
def test_a_seed_fixes_the_weights_despite_random_delays_in_the_env(tmp_path):
    jittery = [*QUICK, *factory("Jittery"), "actors.processes=4"]
    runs = [["cartpole", [*jittery, f"seed={seed}"], tmp_path / str(i)] for i, seed in enumerate([3, 3, 4])]
    first, again, other = (summary["weights_sha256"] for summary in train_each(runs, 2))
    assert first == again != other


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_time_limit_is_bootstrapped_through(tmp_path, n_step):
    settings = [
        "env.max_episode_steps=5",
        "agent.gamma=0.9",
        f"agent.n_step={n_step}",
        "agent.target_period_updates=10",
    ]
    train(tmp_path, *factory("Forever"), *SHORT, *settings, "exploration.final_epsilon=1")
    assert hvd_rl.load_policy(tmp_path).q_values(np.ones((1, 1))) == pytest.approx(
        np.full((1, 2), 10), abs=0.1
    )


def test_rewards_are_clipped_for_learning_only_and_endless_evaluations_are_capped(tmp_path):
    settings = [
        "agent.reward_clip=1",
        "agent.gamma=0",
        "evaluation.max_episode_steps=6",
        "env.max_episode_steps=7",
    ]
    summary = train(tmp_path, *factory("Forever", pay=10), *SHORT, *settings, "env.info_metrics=[price]")
    assert hvd_rl.load_policy(tmp_path).q_values(np.ones((1, 1))) == pytest.approx(np.ones((1, 2)), abs=0.05)
    assert (summary["train_return"], summary["eval_return"]) == (70, 60)
    *_, last, evaluation = metrics_of(tmp_path)
    assert (last["train/info/price"], evaluation["eval/capped"]) == (7, 4)


def test_every_kind_of_observation_with_stacked_frames_and_actions_from_minus_one(tmp_path):
    assert train(tmp_path, *factory("Nested"), *SHORT, "env.frame_stack=2")["eval_return"] == 1
    with pytest.raises(hvd_rl.InputError, match=r"env\.factory names code.*\n.*trust_code=True"):
        hvd_rl.load_policy(tmp_path).make_env()
    policy = hvd_rl.load_policy(tmp_path, trust_code=True)
    env = policy.make_env()
    for seed in range(8):
        seen, _ = env.reset(seed=seed)
        batch = {
            "cue": seen["cue"][None],
            "box": seen["box"][None],
            "rest": [part[None] for part in seen["rest"]],
        }
        assert policy.act(batch).tolist() == [seen["cue"][-1]]
        assert (policy.q_values(batch) == policy.q_values(dict(reversed(batch.items())))).all()
    with pytest.raises(hvd_rl.InputError, match=r"observation/box is float64\[2, 2, 2\]"):
        policy.act(seen)


@pytest.mark.parametrize("preset", ["cartpole", "cartpole-pqn", "cartpole-ppo"])
def test_masks_hold_while_exploring_bootstrapping_and_evaluating(tmp_path, preset):
    length = (
        SHORT
        if preset == "cartpole"
        else [*SMALL, "train.env_steps=2560", "train.round_env_steps=64", "train.batch_size=8"]
    )
    settings = ["agent.gamma=1", "agent.n_step=1", "agent.huber_delta=null", "actors.max_restarts=0"]
    assert train(tmp_path, *factory("Masked"), *length, *settings, preset=preset)["eval_return"] == 100
    policy, first = hvd_rl.load_policy(tmp_path), np.zeros((1, 1))
    assert policy.act(first, mask=[[False, True, False]]).tolist() == [1]
    if policy.has_q_values:
        assert policy.q_values(first)[0] == pytest.approx([1, 1, 100], abs=2)


@pytest.mark.slow
def test_ppo_learns_multi_discrete_actions_and_stops_a_round_at_max_kl(tmp_path):
    settings = [
        "train.env_steps=2560",
        "train.round_env_steps=128",
        "train.batch_size=64",
        "agent.max_kl=0.02",
    ]
    (summary,) = train_each([["cartpole-ppo", [*factory("Dials"), *SMALL, *settings], tmp_path]], 2)
    assert hvd_rl.load_policy(tmp_path).act(np.ones((1, 1))).tolist() == [[6, -1]]
    assert summary["skipped_updates"] > 0
    assert summary["updates"] + summary["skipped_updates"] == 2560 // 64 * 10
    assert len(set(summary["weights_sha256"])) == 1


@pytest.mark.parametrize("ranks", [slow(1), slow(2)])
def test_the_examples_of_a_network_and_a_loss_learn_also_eagerly(tmp_path, ranks):
    examples = ROOT / "scripts/examples"
    user_code = [
        f"agent.network={examples}/own_network.py:residual_mlp",
        f"agent.loss={examples}/own_loss.py:advantage_learning",
    ]
    settings = [
        *factory("TwoRooms"),
        *SHORT,
        *user_code,
        "agent.gamma=0.5",
        "agent.n_step=1",
        "optimizer.learning_rate=1e-3",
    ]
    (summary,) = train_each([["cartpole", [*settings, "exploration.final_epsilon=1"], tmp_path / "a"]], ranks)
    assert len(set(summary["weights_sha256"])) == 1
    with pytest.raises(hvd_rl.InputError, match=r"agent\.network names code"):
        hvd_rl.load_policy(tmp_path / "a")
    q = hvd_rl.load_policy(tmp_path / "a", trust_code=True).q_values(np.arange(2))
    assert q == pytest.approx(np.array([[0, 1], [-2, 2]]), abs=0.15)  # each gap is twice that of plain DQN
    brief = [*settings, "train.env_steps=205"]
    train(tmp_path / "b", *brief, "train.eager=true"), train(tmp_path / "c", *brief)
    eager, graph = (metrics_of(tmp_path / name)[-2]["train/action_gap"] for name in "bc")
    assert eager == pytest.approx(graph, rel=1e-3)


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_real_games_run_and_an_atari_step_costs_one_frame(tmp_path, ranks):
    brief = ["train.env_steps=400", "train.warmup_env_steps=360", "actors.envs=2", "replay.capacity=1000"]
    brief += ["evaluation.episodes=2", "evaluation.max_episode_steps=100"]
    runs = [[name, brief, tmp_path / name] for name in ("minatar", "atari")]
    minatar, atari = train_each(runs, ranks)
    assert (minatar["updates"], atari["updates"]) == (40, 10)
    assert atari["eval_return"] in (-1, -2)  # Pong's opponent scores once in about 45 steps
    assert sum(atari["store_bytes"]) / 1000 <= 7300
    policy = hvd_rl.load_policy(tmp_path / "atari")
    env = policy.make_env()
    env.reset(seed=0)
    first, second = env.step(0), env.step(0)
    assert (second[0][..., :-1] == first[0][..., 1:]).all()
    assert second[4]["frame_number"] - first[4]["frame_number"] == 4
    assert policy.q_values(second[0][None]).shape == (1, 6)


def test_an_atari_frame_can_be_cut_to_some_of_its_rows():
    def first_frames(**kwargs):
        env = make_env(EnvRecipe("ALE/Pong-v5", None, kwargs))
        frames = np.array([env.reset(seed=0)[0], env.step(2)[0]])
        assert frames.shape[1:] == env.observation_space.shape
        return frames

    assert np.array_equal(first_frames(keep_rows=[14, 77]), first_frames()[:, 14:77])
    for rows in ([14, 85], [20, 10], 14, [1.5, 9]):
        with pytest.raises(hvd_rl.InputError, match=r"env\.kwargs\.keep_rows: .* 84 rows"):
            first_frames(keep_rows=rows)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_actors_are_light_seeded_and_free_to_print(tmp_path, ranks):
    settings = [*QUICK, "env.max_episode_steps=4"]
    runs = [
        [
            "cartpole",
            [*settings, *factory("Introspective"), "env.info_metrics=[heavy,inherited]"],
            tmp_path / "a",
        ],
        *(["cartpole", [*settings, *factory("GlobalDice")], tmp_path / name] for name in "bc"),
    ]
    _, first, again = train_each(runs, ranks)
    line = metrics_of(tmp_path / "a")[0]
    assert (line["train/info/heavy"], line["train/info/inherited"]) == (0, 0)
    assert (first["weights_sha256"], first["eval_returns"]) == (
        again["weights_sha256"],
        again["eval_returns"],
    )
    assert len(set(first["eval_returns"])) == 2


def test_the_ladder_gives_each_env_of_the_job_its_own_rate():
    from hvd_rl.agents.registry import make_agent

    config = hvd_rl.load_config("cartpole", ["exploration.ladder=true", "actors.envs=8"])
    assert make_agent(config.agent).epsilon(config, np.arange(8000, 8016)) == pytest.approx(
        [0.4**power for power in range(1, 9)] * 2
    )


def test_a_cpu_job_runs_under_the_batch_policy_and_gives_the_caller_its_own_back(tmp_path):
    before = os.sched_getscheduler(0)
    summary = train(tmp_path, *QUICK, *factory("Scheduled"), "train.env_steps=8")
    assert summary["eval_return"] == 11 * (os.SCHED_BATCH if before == os.SCHED_OTHER else before)
    assert os.sched_getscheduler(0) == before


@pytest.mark.slow
@pytest.mark.parametrize("direct", [True, False])
def test_the_profile_flag_writes_a_profile_and_a_timeline(tmp_path, direct):
    run("train", "cartpole", *QUICK, f"cluster.direct_sum={direct}", "--profile", "--run", tmp_path, ranks=2)
    assert ("ALLREDUCE" in (tmp_path / "horovod_timeline.json").read_text()) == (not direct)
    profile = next(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")).read_bytes()
    assert (b"HorovodDirect" if direct else b"HorovodAllreduce") in profile
