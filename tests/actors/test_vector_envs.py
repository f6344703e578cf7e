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
from hvd_rl.actors.latest import Decisions
from hvd_rl.actors.pool import ActorPool, Processes
from hvd_rl.actors.stepping.steppers import make_stepper
from hvd_rl.config.settings import ActorSettings
from hvd_rl.envs.environments import make_env
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.ops.check_env import check_env
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import row_columns
from tests.support import jobs
from tests.support.marks import slow

HERE = "tests.actors.vector_envs"
ENVS, STACK = 4, 3
ROUNDS = (0, 40, 41, 43, 90, 200)  # some are no multiple of the envs, and some shorter than a lockstep
MODES = ("NextStep", "SameStep", "Disabled")


def recipe(factory="corridors", limit=None, **kwargs):
    return EnvRecipe(None, f"{HERE}:{factory}", kwargs, limit, info_metrics=("cost/fuel",), in_lockstep=True)


def legal_at_random(latest, draws, epsilon, steps):
    """It also stores what it saw, and counts an episode's steps in its state."""
    choice = (latest.mask.cumsum(1) > draws[:, 1:] * latest.mask.sum(1, keepdims=True)).argmax(1)
    columns = {"step": steps, "saw": latest.frames[-1].copy(), "age": latest.state[:, 0]}
    return Decisions(choice, columns, latest.state + 1)


def collect(recipe, processes=1, rounds=ROUNDS, **options):
    """The rounds' collections, and the pool."""
    with contextlib.closing(ActorPool(recipe, range(ENVS), processes, 0, ActorSettings())) as pool:
        pool.describe(threading.Event())
        pool.prepare(STACK, state_size=1)
        pool.process_count, collections = len(pool.pids), []
        for steps in itertools.starmap(range, itertools.pairwise(rounds)):
            collections.append(Collector(pool, legal_at_random, steps, ENVS, np.zeros_like, 0, **options))
            pool.run(collections[-1], threading.Event())
    return collections, pool


def transitions(collections, pool):
    """By the job's step, as the store cuts them from the rows. Each round has to hold exactly its own steps."""
    buffer, found, done = ReplayBuffer.empty(row_columns(pool.task), [500] * ENVS, STACK, 3), {}, 0
    for collection in collections:
        envs, rows = collection.rows()
        stepped = rows["kind"] != 0
        streams, positions = buffer.locate(buffer.append(envs, rows)[stepped])
        steps = rows["step"][stepped]
        assert sorted(steps) == list(range(done, done := done + len(steps)))
        assert np.array_equal(steps % ENVS, streams)
        columns, frames = buffer.transitions(streams, positions, 0.5, 1, None)
        columns |= {
            name: buffer.arrays[pool.task.observation.fields[-1].name][at] for name, at in frames.items()
        }
        assert np.array_equal(columns["observation"], rows["saw"][stepped])
        assert np.array_equal(rows["age"][stepped], rows["length"][stepped] - 1)
        found |= {
            step: {name: c[at].tolist() for name, c in columns.items()} for at, step in enumerate(steps)
        }
    return found


def outcome(*arguments, **options):
    collections, pool = collect(*arguments, **options)
    return transitions(collections, pool), [sorted(collection.episodes) for collection in collections]


@functools.cache
def of_single_envs(limit=None):
    found, episodes = outcome(recipe("Corridor", limit))
    assert len(found) == ROUNDS[-1]
    ends = {(step["discount"], step["next_observation"][-1][2] == (limit or 7)) for step in found.values()}
    assert ends >= {(0, False), (0.5, True)}, "episodes terminate, and are truncated"
    return found, episodes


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
    collections, pool = collect(recipe(kind="stubborn"), Processes(single=4, vector=2))
    assert pool.process_count == 2
    assert transitions(collections, pool) == of_single_envs()[0]


@pytest.mark.parametrize(("factory", "first"), [("one_of_many", 3), slow("Corridor", 0)])
def test_a_factory_of_single_envs_keeps_its_own_num_envs_and_a_process_for_each(factory, first):
    (collection,), pool = collect(recipe(factory), Processes(single=4, vector=1), rounds=(0, 4))
    envs, rows = collection.rows()
    assert pool.process_count == 4
    assert np.array_equal(rows["observation/where"][:, 0], first + envs)


def test_an_env_that_gets_far_ahead_loses_steps_and_every_transition_stays_true():
    found, _ = outcome(recipe(kind="stubborn"), rounds=range(0, 801, 20), most_ahead=4)
    gaps = 0
    for step, own in found.items():
        (env, episode, age, place), after = own["observation"][-1], own["next_observation"][-1]
        assert after == [env, episode, age + 1, place + own["action"]]
        assert [frame[2] for frame in own["observation"]] == [max(age - back, 0) for back in (2, 1, 0)]
        gaps += age > 0 and found[step - ENVS]["next_observation"] != own["observation"]
    assert len(found) == 800
    assert gaps


def test_a_restarted_vector_env_begins_new_episodes_and_the_rounds_stay_whole(tmp_path):
    collections, pool = collect(recipe(kind="stubborn", crash=str(tmp_path / "crashed")))
    found = transitions(collections, pool).values()
    assert (pool.restarts, len(found)) == (1, ROUNDS[-1])
    assert all(step["next_observation"][-1][2] == step["observation"][-1][2] + 1 for step in found)


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_env_of_one_plays_as_a_single_env(mode):
    def played(env):
        seen = [env.reset(seed=0)]
        for _ in range(20):
            seen.append(env.step(1 + seen[-1][-1]["action_mask"].argmax()))
            seen += [env.reset()] if any(seen[-1][2:4]) else []
        return [
            (r[0]["where"].tolist(), *r[1:-1], r[-1]["action_mask"].tolist(), r[-1].get("cost")) for r in seen
        ]

    assert played(make_env(recipe(mode=mode), 2)) == played(make_env(recipe("Corridor"), 2))


def play(recipe, steps, envs=ENVS):
    """In this process. The first legal actions, or with no masks, each action in turn."""
    stepper, found = make_stepper(recipe, range(envs), 0), []
    orders = np.zeros(envs, channel.order_dtype(stepper.task))
    orders["op"], orders["seed"] = channel.RESET, np.arange(envs)
    for step in range(steps):
        found.append(rows := stepper.obey(orders).copy())
        orders["op"], orders["action"] = channel.STEP, (step + np.arange(envs)) % stepper.task.action.count
        if stepper.task.masked:
            orders["action"][rows["env"]] = 2 - rows["mask"][:, ::-1].argmax(1)
    rows = np.concatenate(found)
    return rows[np.argsort(rows["env"], kind="stable")]


SINGLE = {"callable": "gymnasium.wrappers:FlattenObservation", "kwargs": {}}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (recipe(kind="stubborn", mode="Disabled"), "does not obey reset"),
        (recipe(kind="stubborn", limit=3), "needed .* for env.max_episode_steps"),
        (recipe("unstated", mode="SameStep"), r'metadata\["autoreset_mode"\]'),
        (recipe("too_many"), "of 5 where 4 were wanted"),
        (recipe(num_envs=2), "actors.envs sets it"),
        (replace(recipe(), wrappers=[SINGLE]), "takes the wrappers of gymnasium.wrappers.vector"),
    ],
)
def test_a_vector_env_that_would_give_wrong_rows_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        play(given, 20)


def test_returns_are_counted_beneath_a_vector_envs_reward_normalisation():
    scale = {"callable": "gymnasium.wrappers.vector:NormalizeReward", "kwargs": {}}
    plain, scaled = (play(replace(recipe(), wrappers=wrappers), 20) for wrappers in ([], [scale]))
    assert np.array_equal(plain["score"], scaled["score"])
    assert not np.allclose(plain["reward"], scaled["reward"])


def follows_cartpole(rows):
    """Each step's row is what Gymnasium's single CartPole makes of the row before."""
    env = make_env(EnvRecipe("CartPole-v1")).unwrapped
    for before, row in itertools.pairwise(rows):
        if row["kind"]:
            env.reset()
            env.state = before["observation"].astype(float)
            observation, reward, terminated, *_ = env.step(row["action"])
            assert row["observation"] == pytest.approx(observation, abs=1e-5)
            assert (row["reward"], row["kind"] == 2) == (reward, terminated)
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
    separate, batched = (play(own, 260, envs=2) for own in (alone, replace(alone, in_lockstep=True)))
    assert separate["ended"].any()
    for name in set(separate.dtype.names) - {"info"}:
        assert np.array_equal(separate[name], batched[name]), name
    assert np.array_equal(*(rows["info"][rows["ended"]] for rows in (separate, batched)))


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
        ("cartpole", [*quick, *own, f"train.env_steps={steps}"], tmp_path / name)
        for steps in (512, 768)
        for name, own in kinds.items()
    ]
    single, vector = jobs.train_each(runs, ranks=2)[2:]
    assert vector["resumed_from_updates"] > 0
    for key in ("weights_sha256", "eval_return", "episodes", "train_return"):
        assert single[key] == vector[key]
