import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import hvd_rl
from tests.support.envs import TWO_ROOMS_Q, TwoRooms
from tests.support.jobs import ROOT, factory, run, summary_of, the_error, train, train_each
from tests.support.logs import write_cartpole_log, write_log

SMALL = [
    "agent.hidden_units=[32]",
    "train.batch_size=32",
    "optimizer.learning_rate=0.01",
    "dataset.validation_fraction=0.05",
]


def offline(folder, log, *overrides):
    return train(folder, f"dataset.path={log}", *SMALL, *overrides, preset="offline")


@pytest.fixture(scope="module")
def cartpole_log(tmp_path_factory):
    out = tmp_path_factory.mktemp("logs") / "cartpole"
    write_cartpole_log(out, 60)
    return out


@pytest.fixture(scope="module")
def rooms_log(tmp_path_factory):
    out = tmp_path_factory.mktemp("logs") / "rooms"
    write_log(out, TwoRooms(), 400)
    return out


@pytest.mark.slow
def test_300_updates_and_300_more_give_the_bits_of_600(tmp_path, cartpole_log):
    settings = [f"dataset.path={cartpole_log}", *SMALL, "train.round_updates=70"]
    lengths = [(600, "whole"), (300, "halves"), (600, "halves")]
    runs = [
        ["offline", [*settings, f"train.updates={updates}"], tmp_path / name] for updates, name in lengths
    ]
    whole, half, both = train_each(runs, 2)
    assert (both["resumed_from_updates"], both["eval_return"]) == (300, None)
    assert whole["weights_sha256"] == both["weights_sha256"] != half["weights_sha256"]


@pytest.mark.slow
def test_a_checkpoint_knows_its_data_wherever_that_has_moved(tmp_path, cartpole_log):
    offline(tmp_path / "run", cartpole_log, "train.updates=10")
    shutil.copytree(cartpole_log, tmp_path / "moved")
    assert offline(tmp_path / "run", tmp_path / "moved", "train.updates=20")["resumed_from_updates"] == 10
    write_cartpole_log(tmp_path / "other", 61)
    with pytest.raises(hvd_rl.InputError, match="is not the data that"):
        offline(tmp_path / "run", tmp_path / "other", "train.updates=30")
    assert summary_of(tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
def test_more_ranks_than_episodes_still_learn_from_all_of_them(tmp_path):
    write_log(tmp_path / "log", TwoRooms(), 2, lambda room, episode, _: episode)
    settings = [
        f"dataset.path={tmp_path / 'log'}",
        *SMALL,
        "agent.name=dqn",
        "agent.gamma=0",
        "train.updates=300",
    ]
    (summary,) = train_each([["offline", settings, tmp_path / "run"]], 3)
    assert summary["transitions"] == [1, 2, 0]
    q = hvd_rl.load_policy(tmp_path / "run").q_values(np.arange(2))
    assert [q[0, 0], q[0, 1], q[1, 1]] == pytest.approx([0.5, 0, 2], abs=0.05)


@pytest.mark.slow
def test_data_past_the_budget_is_cached_reused_and_gives_the_same_weights(tmp_path, cartpole_log, capsys):
    cache = tmp_path / "cache"
    (cache / "results.partial").mkdir(parents=True)
    tight = ["train.updates=50", "dataset.memory_budget_gb=1e-5", f"dataset.cache_folder={cache}"]
    in_memory = offline(tmp_path / "a", cartpole_log, "train.updates=50")["weights_sha256"]
    assert offline(tmp_path / "b", cartpole_log, *tight)["weights_sha256"] == in_memory
    (column,) = cache.glob("*/0.bin")
    written = column.stat().st_mtime_ns
    assert offline(tmp_path / "c", cartpole_log, *tight)["weights_sha256"] == in_memory
    assert column.stat().st_mtime_ns == written
    assert "damaged" not in capsys.readouterr().err
    sound = column.read_bytes()
    column.write_bytes(sound[:99] + bytes([sound[99] ^ 1]) + sound[100:])
    column.with_name("notes.txt").touch()
    assert offline(tmp_path / "d", cartpole_log, *tight)["weights_sha256"] == in_memory
    assert "is damaged, so the dataset was read again" in capsys.readouterr().err
    assert column.read_bytes() == sound
    assert column.with_name("notes.txt").exists() and (cache / "results.partial").exists()


def test_a_cache_that_would_not_fit_on_the_disk_is_refused_before_it_is_written(
    tmp_path, cartpole_log, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(hvd_rl.InputError, match=r"dataset\.cache_folder: .* GB is free"):
        offline(
            tmp_path / "run",
            cartpole_log,
            "dataset.memory_budget_gb=1e-5",
            f"dataset.cache_folder={tmp_path}/cache",
        )
    assert not list(tmp_path.glob("cache/*/*"))


def test_an_error_in_one_ranks_shard_ends_all_with_one_message(tmp_path):
    import h5py

    rewards = np.array([0, 1, 0, np.nan], np.float32)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(
            observations=np.zeros((4, 2), "f"),
            actions=[0, 1, 0, 1],
            rewards=rewards,
            terminals=[False, True] * 2,
        )
    job = run(
        "train", "offline", f"dataset.path={tmp_path}/log.hdf5", "--run", tmp_path / "run", ranks=2, status=1
    )
    assert "log.hdf5" in the_error(job)
    assert "reward" in the_error(job)


def test_data_that_does_not_fit_the_env_is_refused(tmp_path, cartpole_log):
    with pytest.raises(hvd_rl.InputError, match=r"float32\[4\], but the env has observation float32\[6\]"):
        offline(tmp_path, cartpole_log, "env.id=Acrobot-v1")


def test_conservative_agents_do_not_prefer_an_action_that_the_log_never_took(tmp_path):
    rows = [f"{episode},{episode % 5},{episode % 2},-10,true" for episode in range(100)]
    (tmp_path / "log.csv").write_text("\n".join(["episode,x,action,reward,terminated", *rows]))
    states = np.arange(5.0)[:, None]
    for name, absent_wins in [("brq", False), ("cql", False), ("dqn", True)]:
        offline(
            tmp_path / name,
            tmp_path / "log.csv",
            f"agent.name={name}",
            "dataset.action_count=3",
            "agent.scale_rewards=false",  # so that the absent action's value starts at 0, above the others
            "agent.dueling=false",
            "agent.layer_norm=false",
            "train.updates=1500",
        )
        assert ((hvd_rl.load_policy(tmp_path / name).act(states) == 2) == absent_wins).all()


@pytest.mark.slow
def test_a_table_in_huge_units_is_learned_validated_and_predicted_through_the_script(tmp_path):
    generator = np.random.default_rng(0)
    prices, actions = 1e6 + 1e3 * generator.normal(size=2000), generator.choice(["buy", "sell"], 2000)
    rewards = ((prices < 1e6) == (actions == "buy")).astype(int)
    rows = [
        f"{i},{p:.1f},{a},{r},TRUE" for i, (p, a, r) in enumerate(zip(prices, actions, rewards, strict=True))
    ]
    (tmp_path / "log.csv").write_text("\n".join(["episode,price,action,reward,done", *rows]))
    arguments = tmp_path / "log.csv", tmp_path / "run", *SMALL, "train.updates=600"
    job = run(ROOT / "scripts/train_from_csv.py", *arguments, ranks=2, program="python")
    assert job.out.count("finished after 600 updates") == 1
    summary = summary_of(tmp_path / "run")
    assert sum(summary["transitions"]) == pytest.approx(1900, abs=3)
    assert summary["validation"]["td_error"] < 0.15
    assert summary["validation"]["action_agreement"] == pytest.approx(0.5, abs=0.15)
    (tmp_path / "new.csv").write_text("note,price\n=1+1,999000\nb,1001000\n")
    run("predict", tmp_path / "run", tmp_path / "new.csv", tmp_path / "out.csv")
    first, second = (tmp_path / "out.csv").read_text().splitlines()[1:]
    assert ("buy" in first, "sell" in second, first.lstrip('"').startswith("=")) == (True, True, False)


@pytest.mark.slow
def test_the_atari_script_trains_on_a_real_log_and_plays_the_game(tmp_path):
    log = ROOT / "tests/data/datasets/rlds_rlu_atari_pong_arrayrecord"
    brief = ["train.updates=4", "evaluation.episodes=2", "evaluation.max_episode_steps=100"]
    run(ROOT / "scripts/train_from_atari.py", "Pong", log, tmp_path, *brief, ranks=2, program="python")
    summary = summary_of(tmp_path)
    assert sum(summary["transitions"]) == len(list(hvd_rl.open_dataset(log).transitions()))
    assert summary["eval_return"] in (-1, -2)


@pytest.mark.slow
def test_values_beyond_what_the_rewards_allow_are_warned_about(tmp_path, rooms_log, capsys):
    loss = "def inflate(networks, batch, key):\n    return -networks.online(batch.observation).q[:, 0]\n"
    (tmp_path / "loss.py").write_text(loss)
    offline(tmp_path / "sound", rooms_log, "agent.gamma=0.5", "train.updates=100")
    assert "diverging" not in capsys.readouterr().err
    offline(
        tmp_path / "run",
        rooms_log,
        "agent.gamma=0.5",
        "train.updates=100",
        f"agent.loss={tmp_path}/loss.py:inflate",
    )
    assert "the logged rewards allow at most 4 " in capsys.readouterr().err


@pytest.mark.slow
def test_fitted_q_evaluation_finds_the_policys_value_and_not_the_best_or_the_logs(tmp_path, rooms_log):
    write_log(tmp_path / "poor", TwoRooms(), 50, lambda *_: 0)
    offline(tmp_path / "clone", tmp_path / "poor", "agent.name=bc", "agent.gamma=0.9", "train.updates=100")
    offline(tmp_path / "best", rooms_log, "agent.name=dqn", "agent.gamma=0.9", "train.updates=300")
    for name, value in [("clone", 0.5), ("best", 1.8)]:
        result = json.loads(
            run("evaluate", tmp_path / name, "--dataset", rooms_log, "--updates", 500, "--json").out
        )
        assert result["estimated_return"] == pytest.approx(value, rel=0.1)
        assert result["logged_return"] == pytest.approx(0.5 * 0.5 + 0.25 * 1.8, abs=0.1)
        assert (result["seen_episodes"] > 0) == (name == "best")


def test_an_online_run_starts_from_offline_weights_and_keeps_the_dataset(tmp_path, rooms_log):
    shared = [
        *SMALL,
        "agent.name=dqn",
        "agent.gamma=0.5",
        "agent.n_step=1",
        "agent.layer_norm=false",
        "agent.dueling=false",
    ]
    offline(tmp_path / "offline", rooms_log, *shared, "train.updates=400")
    online = [
        *factory("TwoRooms"),
        *shared,
        f"agent.initial_weights={tmp_path / 'offline'}",
        f"dataset.path={rooms_log}",
    ]
    online += [
        "actors.envs=2",
        "replay.capacity=20",
        "train.warmup_env_steps=100",
        "train.updates_per_env_step=1",
    ]
    online += ["exploration.initial_epsilon=0", "exploration.final_epsilon=0", "optimizer.learning_rate=1e-3"]
    first = train(tmp_path / "online", *online, "train.env_steps=100")
    assert (first["updates"], first["train_return"]) == (0, 2)
    later = train(tmp_path / "online", *online, "train.env_steps=400")
    logged = len(list(hvd_rl.open_dataset(rooms_log).transitions()))
    assert logged < later["transitions"][0] < logged + 20
    assert hvd_rl.load_policy(tmp_path / "online").q_values(np.arange(2)) == pytest.approx(
        TWO_ROOMS_Q, abs=0.1
    )


def test_record_writes_exactly_what_the_env_did_and_tfds_opens_it(tmp_path):
    import tensorflow_datasets as tfds

    settings = [
        *factory("Counting", endings=[[4, True], [7, False]]),
        "train.env_steps=8",
        "evaluation.episodes=0",
    ]
    train(tmp_path / "run", *settings)
    arguments = "record", tmp_path / "run", tmp_path / "log", "--steps", 5001, "--epsilon", 0.9
    assert "--trust-code" in the_error(run(*arguments, status=2))
    run(*arguments, "--trust-code")
    steps = list(hvd_rl.open_dataset(tmp_path / "log").transitions())
    assert len({tuple(step.observation) for step in steps}) == len(steps) == 5001
    assert {step.action for step in steps} == {-1, 0, 1}
    for step in steps:
        env, episode, time = step.observation
        assert (step.reward, *step.next_observation) == (
            10 * episode + time + step.action / 4,
            env,
            episode,
            time + 1,
        )
        assert step.terminated == ((env + episode) % 2 == 0 and time == 4)
    first = next(iter(tfds.builder_from_directory(tmp_path / "log").as_dataset(split="train")))
    assert [step["observation"][2] for step in first["steps"].as_numpy_iterator()][:4] == [1, 2, 3, 4]
