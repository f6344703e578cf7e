"""The installed commands on the mock driver. It computes nothing, so these check counts and placement."""

import json

import gymnasium as gym
import pytest

from hvd_rl.replay.moments import Moments
from tests.mock_gpu import Counts, environment
from tests.support.agents import AGENTS, BOX_AGENTS, BOX_OFFLINE, OFFLINE, knobs
from tests.support.box_envs import HIGH, LOW, TwoKnobs
from tests.support.envs import TwoRooms
from tests.support.jobs import (
    QUICK,
    ROOT,
    SUPPORT,
    Job,
    metrics_of,
    run,
    summary_of,
    the_error,
    train,
    train_each,
    wait_for,
)
from tests.support.logs import write_log

EXAMPLES = ROOT / "scripts/examples"
PONG = ["train.env_steps=384", "train.warmup_env_steps=256", "replay.capacity=4000", "evaluation.episodes=0"]


@pytest.mark.slow
def test_two_ranks_train_on_a_gpu_each_and_the_policy_plays_on_one(tmp_path):
    on_gpu = "actors.policy_device=gpu", "replay.prioritized=true"
    job = run(
        "train",
        "cartpole",
        *QUICK,
        *on_gpu,
        "--run",
        tmp_path / "run",
        ranks=2,
        env=environment(tmp_path / "two"),
    )
    assert summary_of(tmp_path / "run")["updates"] == 48
    assert job.err.count("mirrored on the GPU") == 2
    assert "warning" not in job.err
    counts = Counts.read(tmp_path / "two")
    assert counts.contexts == 0b0011
    # The mock reads zeros back, so only this shows that the loop ran: Gloo fetches each gradient once.
    assert counts.downloads >= 2 * (48 + 1024 // 4)
    assert counts.launches > 2 * 48 * 60
    job = run("evaluate", tmp_path / "run", "--json", env=environment(tmp_path / "one"))
    assert json.loads(job.out)["episodes"] == 2
    counts = Counts.read(tmp_path / "one")
    assert (counts.contexts, counts.launches > 0, counts.bytes_allocated < 1e8) == (0b0001, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_agent_runs_all_its_updates(ranks, tmp_path):
    write_log(tmp_path / "log", TwoRooms(), 30)
    runs, expected = [], []
    for name, (preset, overrides) in AGENTS.items():
        length = (
            [f"dataset.path={tmp_path / 'log'}", "train.updates=300"]
            if name in OFFLINE
            else ["train.env_steps=600"]
        )
        runs.append((preset, [*overrides, *length, "actors.policy_device=gpu"], tmp_path / name))
        expected.append(20 if name in ("pqn", "ppo", "impala") else 300)
    assert [summary["updates"] for summary in train_each(runs, ranks, 1500, environment())] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "names", "env"),
    [(1, list(BOX_AGENTS), "TwoKnobs"), (2, ["td3_bc"], "TwoKnobs"), (2, ["sac", "td3"], "OpenKnobs")],
)
def test_the_agents_for_box_actions_do_too(ranks, names, env, tmp_path):
    write_log(tmp_path / "log", TwoKnobs(), 30, lambda room, episode, generator: generator.uniform(LOW, HIGH))
    offline, runs = [f"dataset.path={tmp_path / 'log'}", "train.updates=100"], []
    bounds = ["env.action_bounds=[[10,-0.03],[14,-0.01]]"] if env == "OpenKnobs" else []
    for name in names:
        (preset, overrides), length = (
            BOX_AGENTS[name],
            offline if name in BOX_OFFLINE else ["train.env_steps=500"],
        )
        settings = [*overrides, *knobs(env), *bounds, *length, "actors.policy_device=gpu"]
        runs.append((preset, settings, tmp_path / name))
    summaries = train_each(runs, ranks, 1500, environment(tmp_path / "counts"))
    assert [summary["updates"] for summary in summaries] == [100] * len(names)
    assert Counts.read(tmp_path / "counts").launches > 100 * 30 * len(names)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_network_and_way_of_running_does_too(ranks, tmp_path):
    plug_ins = (
        f"agent.network={EXAMPLES}/own_network.py:residual_mlp",
        f"agent.loss={EXAMPLES}/own_loss.py:advantage_learning",
    )
    rollouts = (
        "train.round_env_steps=64",
        "train.env_steps=128",
        "train.batch_size=32",
        "train.epochs=2",
        "actors.envs=2",
    )
    cases = [
        *(("atari", [*PONG, f"agent.network={name}"], 32) for name in ("nature", "small_cnn", "impala")),
        ("atari", [*PONG, "agent.name=rainbow", "replay.device=cpu", "agent.precision=bfloat16"], 32),
        ("atari", [*PONG, "agent.head=hl_gauss", "agent.network=small_cnn"], 32),
        ("atari-btr", [*PONG, "actors.envs=4", "train.batch_size=8"], 2),
        (
            "atari-bbf",
            [*PONG, "train.env_steps=264", "train.batch_size=4", "agent.reset_period_updates=4"],
            16,
        ),
        *((name, [*rollouts, "evaluation.episodes=0"], 8) for name in ("atari-hadamax", "minatar-pqn")),
        ("minatar", [*PONG, "train.updates_per_env_step=0.25"], 32),
        ("atari-ppo", [*rollouts, "evaluation.episodes=0"], 8),
        ("pendulum-ppo", [*rollouts, "evaluation.episodes=2", "agent.max_kl=0.1", "replay.device=cpu"], 8),
        ("cartpole", [*QUICK, *plug_ins], 48),
        ("cartpole", [*QUICK, "train.eager=true"], 48),
        ("cartpole", [*QUICK, "env.id=Blackjack-v1"], 48),
    ]
    runs = [(preset, overrides, tmp_path / str(index)) for index, (preset, overrides, _) in enumerate(cases)]
    summaries = train_each(runs, ranks, 1500, environment())
    assert [summary["updates"] for summary in summaries] == [updates for *_, updates in cases]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_composite_actions_games_and_hindsight_do_too(ranks, tmp_path):
    def env(file, name):
        return [f"env.factory={SUPPORT / file}:{name}", "actors.processes=1", "actors.policy_device=gpu"]

    replay = ["train.env_steps=768", "train.warmup_env_steps=256", "train.round_env_steps=256"]
    replay += ["train.updates_per_env_step=0.0625", "evaluation.episodes=4", "actors.envs=4"]
    rollouts = ["train.env_steps=1024", "train.epochs=1", "evaluation.episodes=2"]
    hindsight = [*replay, "replay.hindsight_goals=4"]
    # The mock's actions are all zeros, which these envs allow.
    cases = [
        ("ppo", [*env("composite_envs.py", "Plant"), *rollouts], 8),
        ("rainbow", [*env("composite_envs.py", "Dials"), *replay], 32),
        ("pqn", [*env("composite_envs.py", "Dials"), *rollouts, "train.batch_size=128"], 8),
        ("ppo", [*env("games.py", "ParallelRelay"), *rollouts], 8),
        ("self-play", [*env("games.py", "Nim"), *replay, "self_play.every_env_steps=256"], 32),
        ("dqn", [*env("goal_envs.py", "BitFlipping"), *hindsight], 32),
        ("sac", [*env("goal_envs.py", "Reach"), *hindsight, "replay.device=cpu"], 32),
    ]
    runs = [(preset, overrides, tmp_path / str(index)) for index, (preset, overrides, _) in enumerate(cases)]
    summaries = train_each(runs, ranks, 1500, environment(tmp_path / "counts"))
    assert [summary["updates"] for summary in summaries] == [updates for *_, updates in cases]
    assert Counts.read(tmp_path / "counts").launches > 30 * sum(updates for *_, updates in cases)


@pytest.mark.slow
def test_input_statistics_narrow_on_two_gpus(tmp_path):
    job = [f"env.factory={SUPPORT / 'unit_envs.py'}:Backlog", "actors.processes=2", "evaluation.episodes=0"]
    job += ["train.env_steps=12000", "train.updates_per_env_step=0.004", "exploration.decay_env_steps=256"]
    train_each([("dqn", job, tmp_path / "run")], 2, 600, environment(tmp_path / "counts"))
    # Random play spreads the jobs by about 30, and the mock's action, 0, keeps them within a few.
    manifest = json.loads(max(tmp_path.glob("run/checkpoints/*/manifest.json")).read_text())
    narrowing = manifest["checkpoint"]["parts"]["observation_statistics"]["narrowing: observation"]
    assert Moments.from_json(narrowing["narrow"]).deviation < 10
    assert Counts.read(tmp_path / "counts").launches


@pytest.mark.slow
def test_without_determinism_the_impala_network_is_compiled_too(tmp_path):
    for deterministic in (True, False):
        settings = *PONG, "agent.network=impala", f"cluster.deterministic={deterministic}"
        run(
            "train",
            "atari",
            *settings,
            "--run",
            tmp_path / f"{deterministic}",
            env=environment(tmp_path / f"{deterministic}.n"),
        )
    exact, fastest = (Counts.read(tmp_path / f"{name}.n").launches for name in (True, False))
    assert fastest < 0.9 * exact


@pytest.mark.slow
def test_a_job_stops_on_two_gpus_and_resumes_on_one_with_its_replay(tmp_path):
    command = "train", "cartpole", *QUICK, "--run", tmp_path
    with Job(*command, "train.env_steps=200_000", ranks=2, env=environment()) as job:
        wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and metrics_of(tmp_path))
        (tmp_path / "STOP").touch()
        job.finish()
    stopped = summary_of(tmp_path)
    assert stopped["status"] == "stopped"
    run(*command, f"train.env_steps={stopped['env_steps'] + 256}", env=environment())
    resumed = summary_of(tmp_path)
    assert (resumed["status"], resumed["resumed_from_updates"]) == ("finished", stopped["updates"])
    assert resumed["replay_restored"] == stopped["env_steps"]


@pytest.mark.slow
def test_every_command_takes_one_gpu_or_none_and_little_of_its_memory(tmp_path):
    rows = [
        f"{episode},{step / 10},{step % 2},1,{int(step == 9)}" for episode in range(20) for step in range(10)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["episode,level,action,reward,terminated", *rows]))
    write_log(tmp_path / "log", gym.make("CartPole-v1"), 5)
    train(tmp_path / "table", f"dataset.path={tmp_path / 'log.csv'}", "train.updates=10", preset="offline")
    train(tmp_path / "pole", *QUICK)
    train(tmp_path / "pong", *PONG, "train.env_steps=264", "evaluation.max_episode_steps=20", preset="atari")
    loading = "import hvd_rl; print(hvd_rl.load_policy('pole').act([[0.0] * 4]))"
    commands = [
        (["evaluate", "pole"], "over 2 episodes", 1),
        (["evaluate", "pong", "--episodes", "2"], "over 2 episodes", 1),
        (["evaluate", "pole", "--dataset", "log", "--updates", "300"], "on 5 episodes", 1),
        (["evaluate", "table", "--dataset", "log.csv"], "verdict: ", 1),
        (["explain", "table", "--dataset", "log.csv", "--out", "page.html"], "verdict: ", 1),
        (["train", "offline", "dataset.path=log.csv", "train.updates=2000", "--run", "picked"], "", 1),
        (["record", "pole", "recorded", "--steps", "100"], "100 transitions", 1),
        (["predict", "table", "log.csv", "out.csv"], "Wrote 200 rows", 1),
        (["export", "pole", "model"], "q_values", 0),
        (["export", "pole", "model.onnx"], "q_values", 0),
        (["sweep", "cartpole", *QUICK, "--seeds", "1", "--run", "sweep"], "finished", 1),
        (["-c", loading], "[0]", 1),
    ]
    for index, (command, said, gpus) in enumerate(commands):
        file, program = tmp_path / f"counts{index}", "python" if command[0] == "-c" else "hvd-rl"
        assert said in run(*command, program=program, cwd=tmp_path, env=environment(file)).out
        counts = Counts.read(file)
        assert (counts.contexts, counts.bytes_allocated < 5e8) == (gpus, True), command


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_doctor_runs_the_learner_and_fails_a_gpu_that_computes_nothing(ranks, tmp_path):
    job = run("doctor", "--json", "--run", tmp_path, ranks=ranks, env=environment(), status=1)
    texts = {
        finding["check"]: finding["text"]
        for finding in json.loads(job.out.splitlines()[0].removeprefix("[0]<stdout>:"))["findings"]
    }
    assert "wrong result" in texts["device"]
    assert "96 updates of a CNN and a policy call ran" in texts["training"]


@pytest.mark.slow
def test_a_replay_that_is_demanded_on_too_small_a_gpu_is_refused(tmp_path):
    job = run(
        "train", "atari", "replay.device=gpu", "--run", tmp_path, env=environment(memory_mb=4000), status=2
    )
    assert "replay.device: this rank's observations need 7.1 GB" in the_error(job)


@pytest.mark.slow
def test_train_warns_of_a_gpu_whose_libraries_are_missing(tmp_path):
    env = environment()
    (tmp_path / "libcuda.so.1").symlink_to(f"{env['LD_LIBRARY_PATH'].split(':')[0]}/libmock.so")
    job = run(
        "train", "cartpole", *QUICK, "--run", tmp_path / "run", env=env | {"LD_LIBRARY_PATH": str(tmp_path)}
    )
    assert "trains on its CPU" in job.err
    assert "pip install '.[gpu]'" in job.err


@pytest.mark.slow
def test_two_ranks_that_share_one_gpu_say_so_and_still_train(tmp_path):
    job = run("train", "cartpole", *QUICK, "--run", tmp_path, ranks=2, env=environment(gpus=1))
    assert "Gloo in host memory, because ranks 0 and 1 both use GPU" in job.err
    assert summary_of(tmp_path)["updates"] == 48
