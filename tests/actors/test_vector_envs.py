"""A vector env gives the rows that single envs would, however it resets."""

import contextlib
import functools
import itertools
import json
import threading
from dataclasses import replace

import numpy as np
import pytest

import hvd_rl
from hvd_rl import InputError
from hvd_rl.actors import channel
from hvd_rl.actors.collector import Collector
from hvd_rl.actors.policy_inputs import Decisions
from hvd_rl.actors.pool import ActorPool, Processes
from hvd_rl.actors.stepping.factory import make_stepper
from hvd_rl.config.env_settings import ActorSettings
from hvd_rl.envs.environments import make_env
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.ops.check_env import check_env
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, TERMINAL, row_columns
from tests.support import jobs
from tests.support.marks import slow

HERE = "tests.actors.vector_envs"
ENVS = 4
STACK = 3
ROUNDS = (0, 40, 41, 43, 90, 200)  # some are no multiple of the envs, and some shorter than a lockstep
MODES = ("NextStep", "SameStep", "Disabled")


def recipe(factory="corridors", limit=None, **kwargs):
    return EnvRecipe(
        factory=f"{HERE}:{factory}",
        kwargs=kwargs,
        max_episode_steps=limit,
        info_metrics=("cost/fuel",),
        in_lockstep=True,
    )


def legal_at_random(latest, draws, epsilon, steps):
    """A random policy, which also stores what it saw, and counts an episode's steps in its state."""
    choice = (latest.mask.cumsum(1) > draws[:, 1:] * latest.mask.sum(1, keepdims=True)).argmax(1)
    columns = {"step": steps, "saw": latest.frames[-1].copy(), "age": latest.state[:, 0]}
    return Decisions(choice, columns, latest.state + 1)


def collect(recipe, processes=1, rounds=ROUNDS, **options):
    """Returns each round's collector, and the pool. `rounds` has the job's steps at their boundaries."""
    collectors = []
    with contextlib.closing(ActorPool(recipe, range(ENVS), processes, 0, ActorSettings())) as pool:
        pool.describe(threading.Event())
        pool.prepare(STACK, state_size=1)
        pool.process_count = len(pool.pids)
        for start, stop in itertools.pairwise(rounds):
            collector = Collector(
                pool, legal_at_random, range(start, stop), ENVS, np.zeros_like, 0, **options
            )
            pool.run(collector, threading.Event())
            collectors.append(collector)
    return collectors, pool


def transitions(collectors, pool):
    """Returns the replay buffer's transitions by job step. Each round has to hold exactly its own steps."""
    buffer = ReplayBuffer.empty(row_columns(pool.task), [500] * ENVS, STACK, 3)
    last_field = pool.task.observation.fields[-1].name
    by_step = {}
    for collector in collectors:
        envs, rows = collector.rows()
        stepped = rows["kind"] != NO_STEP
        streams, positions = buffer.locate(buffer.append(envs, rows)[stepped])
        steps = rows["step"][stepped]
        assert sorted(steps) == list(range(len(by_step), len(by_step) + len(steps)))
        assert np.array_equal(steps % ENVS, streams)
        columns, frames = buffer.transitions(streams, positions, 0.5, 1, None)
        columns |= {name: buffer.arrays[last_field][indices] for name, indices in frames.items()}
        assert np.array_equal(columns["observation"], rows["saw"][stepped])
        assert np.array_equal(rows["age"][stepped], rows["length"][stepped] - 1)
        for index, step in enumerate(steps):
            by_step[step] = {name: column[index].tolist() for name, column in columns.items()}
    return by_step


def outcome(*arguments, **options):
    """Returns the transitions, and each round's episodes."""
    collectors, pool = collect(*arguments, **options)
    return transitions(collectors, pool), [sorted(collector.episodes) for collector in collectors]


@functools.cache
def of_single_envs(limit=None):
    by_step, episodes = outcome(recipe("Corridor", limit))
    assert len(by_step) == ROUNDS[-1]
    ends = {(step["discount"], step["next_observation"][-1][2] == (limit or 7)) for step in by_step.values()}
    assert ends >= {(0, False), (0.5, True)}, "episodes terminate, and are truncated"
    return by_step, episodes


@pytest.mark.parametrize(
    ("kind", "mode", "limit"),
    [
        ("stubborn", "NextStep", None),
        ("stubborn", "SameStep", None),
        ("foreign", "Disabled", None),
        ("wrapped", "NextStep", None),
        ("foreign", "NextStep", 4),
        ("foreign", "SameStep", 4),
        *(slow(*case) for case in itertools.product(["sync", "async", "wrapped"], MODES, [None, 4])),
    ],
)
def test_transitions_and_episodes_are_those_of_single_envs(kind, mode, limit):
    assert outcome(recipe(limit=limit, kind=kind, mode=mode)) == of_single_envs(limit)


def test_only_a_vector_factory_gets_few_processes_and_any_number_gives_the_same():
    collectors, pool = collect(recipe(kind="stubborn"), Processes(single=4, vector=2))
    assert pool.process_count == 2
    assert transitions(collectors, pool) == of_single_envs()[0]


@pytest.mark.parametrize(
    ("factory", "kwargs", "first"), [("one_of_many", {"num_envs": 3}, 3), slow("Corridor", {}, 0)]
)
def test_a_factory_of_single_envs_keeps_its_own_num_envs_and_a_process_for_each(factory, kwargs, first):
    (collector,), pool = collect(recipe(factory, **kwargs), Processes(single=4, vector=1), rounds=(0, 4))
    envs, rows = collector.rows()
    assert pool.process_count == 4
    assert np.array_equal(rows["observation/where"][:, 0], first + envs)


def test_a_pool_refuses_a_factory_that_is_given_num_envs_and_returns_a_single_env():
    with pytest.raises(InputError, match=r"set env\.kwargs\.num_envs=3"):
        collect(recipe("one_of_many"), Processes(single=4, vector=1))


def test_an_env_that_gets_far_ahead_loses_steps_and_every_transition_stays_true():
    by_step, _ = outcome(recipe(kind="stubborn"), rounds=range(0, 801, 20), max_steps_ahead=4)
    gaps = 0
    for step, transition in by_step.items():
        frames = transition["observation"]
        env, episode, age, place = frames[-1]
        assert transition["next_observation"][-1] == [env, episode, age + 1, place + transition["action"]]
        assert [frame[2] for frame in frames] == [max(age - back, 0) for back in (2, 1, 0)]
        if age > 0 and by_step[step - ENVS]["next_observation"] != frames:
            gaps += 1
    assert len(by_step) == 800
    assert gaps


def test_a_restarted_vector_env_begins_new_episodes_and_the_rounds_stay_whole(tmp_path):
    collectors, pool = collect(recipe(kind="stubborn", crash=str(tmp_path / "crashed")))
    steps = transitions(collectors, pool).values()
    assert (pool.restarts, len(steps)) == (1, ROUNDS[-1])
    assert all(step["next_observation"][-1][2] == step["observation"][-1][2] + 1 for step in steps)


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_env_of_one_plays_as_a_single_env(mode):
    def comparable(observation, info):
        return observation["where"].tolist(), info["action_mask"].tolist(), info.get("cost")

    def history(env):
        observation, info = env.reset(seed=0)
        events = [comparable(observation, info)]
        for _ in range(20):
            observation, reward, terminated, truncated, info = env.step(1 + info["action_mask"].argmax())
            events.append((comparable(observation, info), reward, terminated, truncated))
            if terminated or truncated:
                observation, info = env.reset()
                events.append(comparable(observation, info))
        return events

    assert history(make_env(recipe(mode=mode), 2)) == history(make_env(recipe("Corridor"), 2))


def play(recipe, steps, envs=ENVS):
    """Returns the rows, by env, of playing here: the last legal action, or without masks each action in turn."""
    stepper = make_stepper(recipe, range(envs), 0)
    commands = np.zeros(envs, channel.command_dtype(stepper.task))
    commands["op"] = channel.RESET
    commands["seed"] = np.arange(envs)
    answers = []
    for step in range(steps):
        rows = stepper.execute(commands).copy()
        answers.append(rows)
        commands["op"] = channel.STEP
        commands["action"] = (step + np.arange(envs)) % stepper.task.action.count
        if stepper.task.masked:
            commands["action"][rows["env"]] = 2 - rows["mask"][:, ::-1].argmax(1)
    rows = np.concatenate(answers)
    return rows[np.argsort(rows["env"], kind="stable")]


SINGLE_ENV_WRAPPER = {"callable": "gymnasium.wrappers:FlattenObservation", "kwargs": {}}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (recipe(kind="stubborn", mode="Disabled"), "does not obey reset"),
        (recipe(kind="stubborn", limit=3), "needed .* for env.max_episode_steps"),
        (
            replace(recipe("unstated", mode="SameStep"), autoreset_mode="NextStep"),
            "does not reset ended envs in",
        ),
        (replace(recipe(mode="SameStep"), autoreset_mode="NextStep"), "states the autoreset mode SameStep"),
        (recipe("too_many"), "of 5 where 4 were wanted"),
        (recipe(num_envs=2), "actors.envs sets it"),
        (replace(recipe(), wrappers=[SINGLE_ENV_WRAPPER]), "takes the wrappers of gymnasium.wrappers.vector"),
    ],
)
def test_a_vector_env_that_would_give_wrong_rows_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        play(given, 20)


def doors(**settings):
    kwargs = {name: settings.pop(name) for name in ("final_key", "truncates") if name in settings}
    return EnvRecipe(**{"factory": f"{HERE}:Doors", "kwargs": kwargs, "in_lockstep": True} | settings)


@pytest.mark.parametrize("in_lockstep", [True, False])
def test_a_vector_env_that_states_no_mode_is_asked_for_it(in_lockstep):
    (objection,) = make_stepper(doors(in_lockstep=in_lockstep), range(2), 0).objections
    assert "Set env.autoreset_mode to SameStep if" in objection.text
    assert not make_stepper(doors(in_lockstep=in_lockstep, autoreset_mode="SameStep"), range(2), 0).objections


@pytest.mark.parametrize("in_lockstep", [True, False])
@pytest.mark.parametrize(
    ("final_key", "truncates"), [(None, False), ("final_obs", True), ("terminal_observation", True)]
)
def test_with_the_mode_set_no_first_step_is_lost(final_key, truncates, in_lockstep):
    given = doors(
        autoreset_mode="SameStep", final_key=final_key, truncates=truncates, in_lockstep=in_lockstep
    )
    rows = play(given, 7, envs=1)
    assert rows["length"].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert rows["observation"][3, 0] == (3 if final_key else 0)


@pytest.mark.parametrize("in_lockstep", [True, False])
def test_a_truncation_whose_last_observation_is_lost_is_refused(in_lockstep):
    with pytest.raises(InputError, match=r'the last observation.* is lost.* info\["final_obs"\]'):
        play(doors(autoreset_mode="SameStep", truncates=True, in_lockstep=in_lockstep), 7, envs=1)


@pytest.mark.parametrize("mode", MODES)
def test_the_setting_stands_for_the_statement(mode):
    stated = play(recipe(mode=mode), 20)
    unstated = play(replace(recipe("unstated", mode=mode), autoreset_mode=mode), 20)
    assert np.array_equal(stated["observation/where"], unstated["observation/where"])


@pytest.mark.slow
def test_ppo_is_refused_the_doors_and_learns_them_once_the_mode_is_set(tmp_path):
    env = [f"env.factory={HERE}:Doors", "actors.processes=1", "train.env_steps=8192"]
    with pytest.raises(InputError, match=r"env\.autoreset_mode"):
        jobs.train(tmp_path / "run", *env, preset="ppo")
    assert jobs.train(tmp_path / "run", *env, "env.autoreset_mode=SameStep", preset="ppo")["eval_return"] == 1


@pytest.mark.parametrize("library", ["ale-py", slow("EnvPool")])
def test_an_asynchronous_pool_is_refused_by_that_name(library):
    if library == "EnvPool":
        pytest.importorskip("envpool")
        given = recipe("pooled", batch_size=2)
    else:
        given = EnvRecipe("ALE/Pong-v5", kwargs={"batch_size": 1}, in_lockstep=True)
    with pytest.raises(
        InputError, match=f"{library}'s asynchronous mode: with batch_size=.* Leave batch_size out"
    ):
        make_stepper(given, range(2 if given.id else 4), 0)


def test_returns_are_counted_beneath_a_vector_envs_reward_normalisation():
    scale = {"callable": "gymnasium.wrappers.vector:NormalizeReward", "kwargs": {}}
    plain = play(recipe(), 20)
    scaled = play(replace(recipe(), wrappers=[scale]), 20)
    assert np.array_equal(plain["score"], scaled["score"])
    assert not np.allclose(plain["reward"], scaled["reward"])


def follows_cartpole(rows):
    """Asserts that each step is what a single CartPole makes of the row before. Returns whether many episodes ended."""
    env = make_env(EnvRecipe("CartPole-v1")).unwrapped
    for before, row in itertools.pairwise(rows):
        if row["kind"] != NO_STEP:
            env.reset()
            env.state = before["observation"].astype(float)
            observation, reward, terminated, *_ = env.step(row["action"])
            assert row["observation"] == pytest.approx(observation, abs=1e-5)
            assert (row["reward"], row["kind"] == TERMINAL) == (reward, terminated)
        elif row["env"] == before["env"]:
            assert before["ended"]
            assert np.abs(row["observation"]).max() <= 0.05
    return rows["ended"].sum() > ENVS


def test_an_ids_own_vector_version_takes_the_time_limit():
    rows = play(EnvRecipe("CartPole-v1", max_episode_steps=25, vectorized=True, in_lockstep=True), 150)
    assert follows_cartpole(rows)
    assert rows["length"].max() == 25


def test_an_id_without_a_vector_version_says_so():
    stepper = make_stepper(EnvRecipe("Acrobot-v1", vectorized=True, in_lockstep=True), range(2), 0)
    assert "env.vectorized has no effect" in stepper.new_warnings()[0]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 25])
def test_envpool_gives_true_transitions_with_no_step_lost_to_a_reset(limit):
    pytest.importorskip("envpool")
    rows = play(replace(recipe("pooled", limit), info_metrics=()), 151)
    assert follows_cartpole(rows)
    assert np.count_nonzero(rows["kind"]) == 150 * ENVS


@pytest.mark.parametrize(("game", "sticky"), [("Breakout", 0.25), slow("Pong", 0), slow("Seaquest", 0)])
def test_atari_games_in_one_batch_give_the_rows_of_separate_ones(game, sticky):
    alone = EnvRecipe(
        f"ALE/{game}-v5", None, {"repeat_action_probability": sticky}, 190, info_metrics=("lives",)
    )
    separate = play(alone, 260, envs=2)
    batched = play(replace(alone, in_lockstep=True), 260, envs=2)
    assert separate["ended"].any()
    for name in set(separate.dtype.names) - {"info"}:
        assert np.array_equal(separate[name], batched[name]), name
    assert np.array_equal(separate["info"][separate["ended"]], batched["info"][batched["ended"]])


def settings(factory="corridors", **kwargs):
    return [f"env.factory={HERE}:{factory}", f"env.kwargs={json.dumps(kwargs)}", "env.frame_stack=2"]


@pytest.mark.slow
def test_check_env_plays_the_whole_vector_env_too():
    report = check_env(hvd_rl.load_config("cartpole", [*settings(kind="stubborn"), "actors.envs=6"]), 0.2)
    assert (report["vector"]["envs"], report["vector"]["runs_ahead"], report["masked"]) == (6, True, True)
    with pytest.raises(InputError, match="does not obey reset"):
        check_env(hvd_rl.load_config("cartpole", settings(kind="stubborn", mode="Disabled")), 0.2)


@pytest.mark.slow
def test_two_ranks_learn_and_resume_to_the_weights_and_scores_of_single_envs(tmp_path):
    quick = [*jobs.QUICK, "train.env_steps=512", "actors.processes=2"]
    kinds = {"single": settings("Corridor"), "vector": settings(kind="stubborn", mode="SameStep")}
    runs = [
        ("cartpole", [*quick, *env_settings, f"train.env_steps={steps}"], tmp_path / name)
        for steps in (512, 768)
        for name, env_settings in kinds.items()
    ]
    single, vector = jobs.train_each(runs, ranks=2)[2:]
    assert vector["resumed_from_updates"] > 0
    for key in ("weights_sha256", "eval_return", "episodes", "train_return"):
        assert single[key] == vector[key]
