"""What a game's turns are, and how its agents' steps are laid end to end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_rl.actors.games.queues import GameQueue, Pieces, take_rows
from hvd_rl.envs.games import as_game
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, STEP, TERMINAL, Column
from tests.support.games import ParallelRelay, Relay

COLUMNS = {name: Column((), "int64") for name in ("observation", "action", "reward", "kind", "depth")}
RECORD = np.dtype([(name, "i8") for name in COLUMNS])


def play(game, action):
    """Returns the steps that are learned from, as seat, reward and whether it ended, and the seats' last scores."""
    game.reset(seed=0)
    steps, scores = [], {}
    while acting := [turn.seat for turn in game.turns if not turn.ended]:
        game.step(dict.fromkeys(acting, action))
        steps += [
            (turn.seat, turn.reward, turn.ended) for turn in game.turns if turn.is_learned and turn.depth
        ]
        scores |= {turn.seat: turn.score for turn in game.turns}
    return steps, scores


def test_at_a_truncation_only_the_agent_in_turn_completes_its_step():
    # The giver, the taker, the leaver and the giver again have moved. The taker would be next.
    steps, scores = play(as_game(Relay(limit=4), None), action=0)
    assert steps == [(0, 0, False), (1, 0.5, True)]
    assert scores == {0: 0, 1: 1, 2: 0.25}


def test_under_our_time_limit_every_agent_completes_all_its_steps():
    steps, scores = play(as_game(Relay(limit=0), 2), action=0)
    assert [(seat, reward) for seat, reward, _ in steps] == [(0, 0), (1, 0.5), (2, 0.25)] * 2
    assert scores == {0: 0, 1: 1.5, 2: 0.5}  # the taker was also paid once before its first turn


def test_an_agent_that_has_left_is_given_no_more_actions():
    steps, _ = play(as_game(ParallelRelay(limit=2), None), action=1)
    assert steps == [(0, 1, False), (1, 2.5, False), (2, 1, True), (0, 1, True), (1, 2.5, True)]


def test_an_env_that_pays_an_agent_only_in_steps_that_are_cut_is_refused():
    game = as_game(Relay(limit=1), None)
    with pytest.raises(InputError, match="giver is paid only when it is truncated out of turn"):
        for _ in range(20):
            play(game, action=1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    moves=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=20, max_size=60),
    frame_stack=st.integers(1, 3),
    pieces=st.builds(Pieces, st.integers(1, 6), st.booleans(), st.booleans()),
    round_steps=st.integers(1, 7),
)
def test_the_replay_buffer_gets_each_step_once_with_its_own_agents_frames(
    moves, frame_stack, pieces, round_steps
):
    queue = GameQueue(3, frame_stack, pieces)
    buffer = ReplayBuffer.empty(COLUMNS, [1000], frame_stack, 1)
    episodes, stacks = [[], [], []], {}
    for number, (seat, die) in enumerate(moves, 1):
        seen = episodes[seat]
        kind = NO_STEP if not seen else STEP if die else TERMINAL
        stacks[number] = ([0] * frame_stack + seen)[-frame_stack:]
        queue.add(seat, np.array([(number, 0, number, kind, len(seen))], RECORD)[0], {})
        seen.append(number)
        if kind == TERMINAL:
            queue.end_episode(seat)
            seen.clear()
        while queue.available >= round_steps:
            buffer.append(*take_rows([queue], np.array([round_steps])))
    slots = buffer.usable_slots()
    columns, frames = buffer.transitions(*buffer.locate(slots), 1, 1, None)
    numbers = columns["reward"].astype(int).tolist()
    assert len(set(numbers)) == len(numbers) == np.count_nonzero(buffer.arrays["kind"])
    assert len(numbers) % round_steps == 0
    assert buffer.arrays["observation"][frames["observation"]].tolist() == [
        stacks[number] for number in numbers
    ]
    assert buffer.arrays["observation"][frames["next_observation"][:, -1]].tolist() == numbers
