"""The agents for Box actions: they learn known answers, on any rank count, and start from each other."""

import json

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from tests.programs.one_box_batch import updated
from tests.support.agents import BOX_AGENTS, BOX_OFFLINE, knobs
from tests.support.box_envs import BEST, HIGH, LOW, RADIUS, OpenKnobs, TwoKnobs
from tests.support.jobs import run_script, train, train_each
from tests.support.logs import write_log
from tests.support.marks import slow

ROOMS = np.arange(2)


def logged(folder, env=None, spread=1.0):
    """With a spread of 1 the actions are uniform, and with 0 the best."""

    def choose(room, episode, generator):
        return BEST[room] + spread * (generator.uniform(LOW, HIGH) - BEST[room])

    write_log(folder / "log", env or TwoKnobs(), 500, choose)
    return f"dataset.path={folder / 'log'}"


def trained(name, run, *more):
    preset, overrides = BOX_AGENTS[name]
    return train(run, *overrides, *more, preset=preset)


def miss(run):
    return np.abs((hvd_rl.load_policy(run).act(ROOMS) - BEST) / RADIUS).max()


def expectile_of_the_last_reward(level):
    """Under uniform actions."""
    actions = np.random.default_rng(0).uniform(LOW, HIGH, (10_000, *LOW.shape))
    rewards, value = 1 - np.sum(((actions - BEST[1]) / RADIUS) ** 2, axis=(1, 2)), 0
    for _ in range(20):
        value = np.average(rewards, weights=np.where(rewards > value, level, 1 - level))
    return value


@pytest.mark.parametrize("name", ["sac", *map(slow, ["td3", "td3_bc", "iql", "bc", "rebrac"])])
def test_finds_the_best_action_and_its_value(name, tmp_path):
    data = [logged(tmp_path, spread=0.1 if name == "bc" else 1)] if name in BOX_OFFLINE else []
    # TD3 and TD3+BC stop on a corner of their critic, and with 32 units those may be 0.15 apart.
    wider = ["agent.hidden_units=[64,64]"] if name in ("td3", "td3_bc", "rebrac") else []
    summary = trained(name, tmp_path / "run", *data, *wider)
    assert miss(tmp_path / "run") < 0.15
    assert summary["eval_return"] > 1.95
    policy = hvd_rl.load_policy(tmp_path / "run")
    explored = policy.act(np.zeros(500, int), deterministic=False)
    assert all(action in TwoKnobs.action_space for action in explored)
    assert len(np.unique(explored)) > 500
    if name != "bc":
        values = policy._network.agent.action_value(policy._network, ROOMS, np.float32(BEST[:, :, 0]))
        following = expectile_of_the_last_reward(0.95) if name == "iql" else 1
        assert values.numpy() == pytest.approx([1 + following / 2, 1], abs=0.15)


@pytest.mark.slow
def test_rebrac_picks_penalties_that_let_it_leave_a_uniform_log(tmp_path, capsys):
    open_penalties = "agent.actor_penalty=null", "agent.critic_penalty=null", "train.updates=2000"
    summary = trained("rebrac", tmp_path / "run", logged(tmp_path), *open_penalties)
    assert summary["eval_return"] > 1.9
    assert summary["picked"]["settings"]["agent.actor_penalty"] <= 0.1
    assert "and agent.critic_penalty=" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_learns_from_pictures_in_a_dict_with_priorities_and_two_step_returns(name, tmp_path):
    more = *knobs("PicturedKnobs"), "replay.prioritized=true", "agent.n_step=2", "agent.hidden_units=[32]"
    assert trained(name, tmp_path, *more, "optimizer.learning_rate=0.001")["eval_return"] > 1.9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iql", "td3_bc"])
def test_unbounded_actions_take_their_scale_from_the_log(name, tmp_path, capsys):
    summary = trained(name, tmp_path / "run", *knobs("OpenKnobs"), logged(tmp_path, OpenKnobs()))
    assert summary["eval_return"] > 1.9
    assert "finite bounds" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_finds_the_best_action_of_an_unbounded_env_within_the_bounds_that_are_set(name, tmp_path):
    bounds = "env.action_bounds=[[10,-3],[14,-1]]"
    assert trained(name, tmp_path, *knobs("LargeOpenKnobs"), bounds)["eval_return"] > 1.9


@pytest.mark.slow
def test_iql_finds_good_prices_from_single_noisy_sales(tmp_path):
    def chance(buyers, prices):
        return 1 / (1 + np.exp((prices - 15 - 25 * buyers[:, 0]) / 2.5))

    generator = np.random.default_rng(0)
    buyers, prices = generator.random((20_000, 4)), generator.uniform(10, 40, 20_000)
    sales = prices * (generator.random(20_000) < chance(buyers, prices))
    np.savez(tmp_path / "log.npz", observations=buyers, actions=prices, rewards=sales, terminals=prices > 0)
    short = "agent.hidden_units=[64,64]", "train.updates=1500"
    train(tmp_path / "run", f"dataset.path={tmp_path / 'log.npz'}", *short, preset="offline-continuous")
    chosen = hvd_rl.load_policy(tmp_path / "run").act(buyers).ravel()
    assert np.mean(chosen * chance(buyers, chosen)) > 19  # the log has 11.8, and the best prices 19.7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iql", "td3_bc"])
def test_an_offline_policy_does_not_depend_on_the_rewards_unit(name, tmp_path):
    actions = []
    for unit in (1 / 1024, 1024):
        folder = tmp_path / str(unit)
        trained(name, folder / "run", logged(folder, TwoKnobs(unit)), "train.updates=100")
        actions.append(hvd_rl.load_policy(folder / "run").act(ROOMS) / RADIUS)
    assert actions[0] == pytest.approx(actions[1], abs=1e-4)


@pytest.mark.slow
def test_inherited_critics_keep_their_scale_of_rewards_and_new_ones_get_the_logs(tmp_path):
    def scale(name, run, unit, *more):
        short = "train.updates=2", "train.eager=true", "evaluation.episodes=0"
        trained(name, tmp_path / run, logged(tmp_path / f"{run}-data", TwoKnobs(unit)), *short, *more)
        heads = hvd_rl.load_policy(tmp_path / run)._network.heads
        return float(heads["critics"].reward_scale.numpy()) if "critics" in heads else None

    fresh_scale = scale("td3_bc", "fresh", 1)
    scale("bc", "bc", 1)
    assert scale("iql", "a", 100, f"agent.initial_weights={tmp_path / 'bc'}") == pytest.approx(
        fresh_scale / 100
    )
    assert scale("iql", "b", 100, f"agent.initial_weights={tmp_path / 'fresh'}") == fresh_scale


@pytest.mark.slow
def test_an_online_agent_starts_from_an_offline_ones_actor_and_critics(tmp_path):
    data = logged(tmp_path)
    for first, then in [("iql", "sac"), ("bc", "td3"), ("td3_bc", "td3"), ("iql", "iql")]:
        start, run = tmp_path / first, tmp_path / f"{first}-{then}"
        trained(first, start, data, "train.updates=20", "train.eager=true", "evaluation.episodes=0")
        no_update = (
            "train.env_steps=100",
            "train.eager=true",
            f"agent.name={then}",
            f"agent.initial_weights={start}",
        )
        trained("sac", run, *no_update, data)
        policies = [hvd_rl.load_policy(folder) for folder in (start, run)]
        assert policies[1].act(ROOMS) == pytest.approx(policies[0].act(ROOMS), rel=1e-6)
        if then == "sac":
            explored = policies[1].act(np.zeros(500, int), deterministic=False)
            assert 0.05 < np.std(explored / RADIUS, axis=0).max() < 0.25
            log_temperature = policies[1]._network.state_dict()["heads/log_temperature/value"]
            assert np.exp(log_temperature) == pytest.approx(0.01)
        if first != "bc":
            old, new = (
                p._network.agent.action_value(p._network, ROOMS, np.float32(BEST[:, :, 0])) for p in policies
            )
            assert new.numpy() == pytest.approx(old.numpy())
    with pytest.raises(hvd_rl.InputError, match="its weights do not fit this network"):
        trained("sac", tmp_path / "narrow", *no_update, "agent.hidden_units=[32,16]")


@pytest.mark.parametrize(
    "eager", [{"sac": True, "td3_bc": True}, slow({name: name != "td3_bc" for name in BOX_AGENTS})]
)
def test_two_ranks_with_unequal_shares_give_the_update_of_one(eager):
    results = run_script("one_box_batch.py", json.dumps(eager), ranks=2)
    assert results.keys() == eager.keys()
    for name, (changes, digests, _) in results.items():
        assert digests[0] == digests[1]
        alone, _, least_step = updated(name, Ranks(), eager[name])
        assert least_step > (5e-6 if name == "rebrac" else 1e-5), name  # whose last layers start near 0
        assert np.concatenate(changes) == pytest.approx(np.concatenate(alone), rel=1e-4, abs=1e-6), name


def test_a_schedule_slows_the_actor_of_iql_and_not_its_critics():
    schedules = ["optimizer.schedule=constant"], ["optimizer.schedule=linear", "optimizer.decay_updates=1"]
    constant, decayed = (updated("iql", Ranks(), True, *schedule)[0] for schedule in schedules)
    slowed = [index for index, pair in enumerate(zip(constant, decayed, strict=True)) if pair[0] != pair[1]]
    # The actor's two layers follow the units of observations and actions, and its deviation follows the critics.
    assert slowed == [6, 7, 8, 9, 19]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)])
def test_every_agent_goes_on_with_another_rank_count(ranks, tmp_path):
    data, summaries = logged(tmp_path), []
    for part, count in enumerate(ranks, 1):
        lengths = [data, f"train.updates={10 * part}"], [f"train.env_steps={400 + 10 * part}"]
        common = "replay.prioritized=true", "train.round_env_steps=10", "train.eager=true"
        runs = [
            (
                preset,
                [*overrides, *lengths[name not in BOX_OFFLINE], *common],
                tmp_path / name,
            )
            for name, (preset, overrides) in BOX_AGENTS.items()
        ]
        summaries.append(train_each(runs, count))
    for first, second in zip(*summaries, strict=True):
        assert (second["resumed_from_updates"], second["updates"]) == (10, 20)
        assert len(set(second["weights_sha256"])) == 1
        assert second["weights_sha256"][0] != first["weights_sha256"][0]


def test_a_preset_for_the_other_kind_of_action_names_the_right_one(tmp_path):
    with pytest.raises(hvd_rl.InputError, match="offline-continuous"):
        train(tmp_path / "a", logged(tmp_path), preset="offline")
    with pytest.raises(hvd_rl.InputError, match="preset dqn"):
        train(tmp_path / "b", "env.id=CartPole-v1", preset="sac")


def test_a_tables_whole_prices_are_not_silently_taken_as_choices(tmp_path, capsys):
    rows = (f"{row / 7},{20 + 5 * (row % 4)},{row % 3}" for row in range(40))
    (tmp_path / "log.csv").write_text("\n".join(["age,action,reward", *rows]))
    short = (
        f"dataset.path={tmp_path / 'log.csv'}",
        "dataset.one_step=true",
        "train.updates=1",
        "train.eager=true",
    )
    short += "agent.hidden_units=[4]", "dataset.validation_fraction=0"
    with pytest.raises(hvd_rl.InputError, match=r"dataset\.continuous_actions=true"):
        train(tmp_path / "a", *short, preset="offline-td3-bc")
    for quantities in (False, True):
        more = f"dataset.continuous_actions={quantities}"
        train(tmp_path / more, *short, more, preset="offline-continuous")
        assert ("taken as 4 unrelated actions" in capsys.readouterr().err) != quantities
