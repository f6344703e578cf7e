"""What a batch may have beyond plain transitions: a share from the log, a schedule, and the steps that follow."""

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.replay_sampler import ReplaySampler
from tests.programs.mixed_draws import buffer_of, mixed_sampler, summary_of_draws
from tests.support.envs import TWO_ROOMS_Q, TwoRooms
from tests.support.jobs import factory, run_script, train
from tests.support.logs import write_log


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("share", "from_log"), [(0, 0), (0.25, 8), (1, 32)])
def test_each_batch_has_exactly_its_share_from_the_log(share, from_log, prioritized):
    sampler = mixed_sampler(range(1, 4), range(100, 190), share, prioritized, Ranks())
    rewards = sampler.draw(range(200)).columns["reward"]
    assert set((rewards >= 100).sum(1)) == {from_log}
    assert len(np.unique(rewards)) == {0: 3, 0.25: 93, 1: 90}[share]


def test_the_log_fills_the_batch_until_the_envs_have_a_step():
    drawn = mixed_sampler([], range(100, 103), 0.25, False, Ranks()).draw(range(5)).columns
    assert set(drawn["reward"].ravel()) == {100, 101, 102}
    assert drawn["weight"].sum(1) == pytest.approx(1)


def test_importance_weights_undo_the_priorities_and_not_the_share():
    sampler = mixed_sampler(range(1, 4), range(100, 190), 0.25, True, Ranks())
    assert summary_of_draws(sampler, Ranks()) == pytest.approx([0.25, 2, 144.5], rel=0.02)


@pytest.mark.slow
def test_the_share_holds_for_the_job_when_one_rank_has_most_of_the_log():
    for summary in run_script("mixed_draws.py", ranks=2):
        assert summary == pytest.approx([0.25, 20.5, 149.5], rel=0.02)


def test_a_share_without_a_log_is_refused():
    with pytest.raises(hvd_rl.InputError, match=r"replay\.dataset_share: there is no log"):
        hvd_rl.load_config("cartpole", ["replay.dataset_share=0.5"])


@pytest.mark.slow
def test_a_run_learns_the_mixture_of_a_log_and_an_env_that_pay_differently(tmp_path):
    class Generous(TwoRooms):
        def step(self, action):
            observation, reward, *ends = super().step(action)
            return observation, 3 * reward, *ends

    write_log(tmp_path / "log", Generous(), 40, lambda room, episode, draw: int(draw.random() < 0.5))
    settings = [*factory("TwoRooms"), f"dataset.path={tmp_path / 'log'}", "replay.dataset_share=0.5"]
    settings += ["agent.gamma=0.5", "agent.n_step=1", "agent.huber_delta=null", "agent.hidden_units=[32]"]
    settings += ["exploration.final_epsilon=1", "train.env_steps=8000", "agent.target_period_updates=50"]
    train(tmp_path / "run", *settings, "evaluation.episodes=0", preset="dqn")
    # The log has a hundredth of the steps. Its share of each pair of room and action is only about a half.
    assert hvd_rl.load_policy(tmp_path / "run").q_values(np.arange(2)) == pytest.approx(
        2 * TWO_ROOMS_Q, abs=0.4
    )


def sampler_of_one_episode(**options):
    """Its steps pay 1, 2 and 3, and have these as their actions and their next observations."""
    return ReplaySampler(
        buffer_of([[1, 2, 3]]), hvd_rl.load_config("cartpole", ["agent.n_step=1"]), 9, Ranks(), **options
    )


def test_a_schedule_sets_each_updates_discount_and_length():
    sampler = sampler_of_one_episode(
        return_schedule=lambda update, total: [(0.5, 2), (total / 10, 1)][update - 4]
    )
    drawn = sampler.draw(range(4, 6)).columns
    by_update = [
        set(zip(*(drawn[name][place].tolist() for name in ("action", "reward", "discount")), strict=True))
        for place in range(2)
    ]
    assert by_update[0] == {(1, 2, 0.25), (2, 3.5, 0), (3, 3, 0)}
    assert by_update[1] == {(1, 1, float(np.float32(0.9))), (2, 2, float(np.float32(0.9))), (3, 3, 0)}


@pytest.mark.parametrize("result", [(1.5, 1), (0.9, 0), (0.9, 2.5), 0.9])
def test_a_schedule_that_returns_nonsense_is_refused(result):
    with pytest.raises(hvd_rl.InputError, match="return_schedule"):
        sampler_of_one_episode(return_schedule=lambda update, total: result).draw(range(1))


def test_the_future_stops_at_the_end_of_the_episode():
    sampler = sampler_of_one_episode(future_steps=3)
    drawn = sampler.draw(range(1))
    seen = sampler.buffer.arrays["observation"][drawn.frames["future_observation"][0, :, :, 0]]
    samples = zip(drawn.columns["future_action"][0], seen, drawn.columns["future_valid"][0], strict=True)
    assert {tuple(np.concatenate(sample).tolist()) for sample in samples} == {
        (1, 2, 3, 1, 2, 3, True, True, True),
        (2, 3, 3, 2, 3, 3, True, True, False),
        (3, 3, 3, 3, 3, 3, True, False, False),
    }


@pytest.mark.parametrize(("n_step", "expected"), [(1, [2, 3, 0]), (2, [3, 0, 0])])
def test_the_next_action_is_the_one_after_the_last_summed_reward(n_step, expected):
    buffer = buffer_of([[1, 2, 3]])
    buffer.gives_next_action = True
    columns = buffer.transitions(np.zeros(3, int), np.arange(1, 4), 0.9, n_step, None).columns
    assert columns["next_action"].tolist() == expected
    assert columns["has_next_action"].tolist() == [action > 0 for action in expected]
