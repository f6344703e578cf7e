"""Learns a round with periodic averaging, beside lone learners that each get one rank's batches."""

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.replay.buffer import Transitions
from tests.programs.one_batch import BATCH, CPU, TASK, UPDATES, batches, learner_of, strategy_of
from tests.programs.result import hand_over

SHARES, TARGET_STEP = (0.75, 0.25), 0.1
SETTINGS = ["agent.hidden_units=[8]", "agent.target_period_updates=1", f"agent.target_step={TARGET_STEP}"]
HALF = BATCH // 2


def drawn_on(rank):
    """Returns what a rank draws for a round. It has three updates, so a rank's second batch is half padding."""
    columns = batches(replay_free=False)
    columns["weight"][:] = SHARES[rank] / HALF
    samples = slice(rank * HALF, (rank + 1) * HALF)
    frames = {name: columns.pop(name)[0][:, samples] for name in ("observation", "next_observation")}
    return Transitions({name: column[:, samples] for name, column in columns.items()}, frames)


def chunk_of(drawn, rows):
    tf = import_tensorflow()
    columns = drawn.columns | {name: (column,) for name, column in drawn.frames.items()}
    return tf.nest.map_structure(lambda column: tf.constant(column[rows]), columns)


def alone(config, rank):
    """Learns from the rank's batches, merged by hand, with a target network that stands still."""

    def by_hand(column):
        return np.stack([np.concatenate([column[0], column[1]]), np.concatenate([column[2], column[2]])])

    merged = Transitions(
        *({name: by_hand(column) for name, column in part.items()} for part in drawn_on(rank))
    )
    merged.columns["weight"] = np.float32([[1 / BATCH] * BATCH, [1 / HALF] * HALF + [0] * HALF])
    learner, loop = learner_of(config, TASK, strategy_of(config))
    outcome = loop.run(chunk_of(merged, slice(2)), 2, False)
    return numbers(learner, outcome)


def numbers(learner, outcome):
    state = {name: array.tolist() for name, array in learner.state_dict().items()}
    return state | {"loss": outcome.metrics["loss"], "priorities": outcome.priorities.tolist()}


def averaged(loop, drawn, done=0, stop=False):
    merged = loop.begin_round(drawn, done)
    outcomes = []
    for row in (0, 1):
        outcomes.append(loop.run(chunk_of(merged, slice(row, row + 1)), 1, stop))
        if outcomes[-1].updates:
            break
    return outcomes


if __name__ == "__main__":
    ranks = Ranks(detect_launcher())
    claim_device(0, 1)
    from hvd_rl.learner.local_sgd import LocalSgdStrategy
    from hvd_rl.learner.xla_plan import Execution

    config = hvd_rl.load_config("cartpole", SETTINGS)
    learner, loop = learner_of(config, TASK, LocalSgdStrategy(Execution(CPU), ranks, 4, UPDATES), range(HALF))
    before = {name: array.tolist() for name, array in learner.state_dict().items()}
    first, second = averaged(loop, drawn_on(ranks.rank), stop=ranks.rank == 1)
    results = {
        "before": before,
        "together": numbers(learner, second),
        "outcomes": [[outcome.updates, outcome.stop] for outcome in (first, second)],
        "rate": learner.learning_rate,
        "alone": alone(
            hvd_rl.load_config("cartpole", [*SETTINGS, "agent.target_period_updates=99"]), ranks.rank
        ),
    }
    spoiled = drawn_on(ranks.rank)
    spoiled.columns["reward"][0, 0] = np.nan if ranks.rank == 1 else 0
    results["fault"] = averaged(loop, spoiled, UPDATES)[-1].not_finite
    hand_over(ranks.gather(results))
