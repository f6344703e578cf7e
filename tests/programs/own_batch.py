"""Updates the user's code from the same batches, however many ranks share them."""

import json
import sys

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from tests.programs.one_batch import BATCH, TASK, batches, chunk_of, learner_of, strategy_of
from tests.programs.result import hand_over
from tests.support.jobs import ROOT, SUPPORT

_PLAIN = ["optimizer.name=sgd", "optimizer.learning_rate=0.1", "optimizer.max_gradient_norm=null"]
EXAMPLE = ROOT / "scripts/examples/own_auxiliary.py"
AUXILIARY = [f"agent.network={EXAMPLE}:torso", f"agent.loss={EXAMPLE}:WithModel"]


def own(key, code, /, **kwargs):
    """Returns overrides that name something in own_code.py."""
    arguments = "kwargs" if key == "name" else f"{key}_kwargs"
    return [f"agent.{key}={SUPPORT / 'own_code.py'}:{code}", f"agent.{arguments}={json.dumps(kwargs)}"]


def learner_with(*overrides, preset="cartpole", ranks=None, masked=False, samples=range(BATCH)):
    """Returns a learner that carries its update loop, for `learn`."""
    plain = [
        *_PLAIN,
        "optimizer.schedule=constant",
        "agent.hidden_units=[]",
        "agent.dueling=false",
        "train.eager=true",
    ]
    config = hvd_rl.load_config(preset, [*plain, *overrides])
    learner, loop = learner_of(config, TASK, strategy_of(config, ranks, masked), samples)
    learner.loop = loop
    return learner


def learn(learner, updates=1):
    """Makes some updates, and returns the metrics' means."""
    columns = batches(replay_free=learner.settings.name == "ppo")
    chunk = chunk_of(columns, learner.loop.samples)
    outcome = learner.loop.run(chunk, updates, False)
    return {name: total / updates for name, total in outcome.metrics.items()}


def after_two_updates(overrides, ranks, masked=False):
    """Returns each rank's state, the metrics and the warnings. Two ranks have 5 and 11 samples."""
    samples = [range(5), range(5, BATCH)][ranks.rank] if ranks.size > 1 else range(BATCH)
    learner = learner_with(
        "agent.target_period_updates=1", *overrides, ranks=ranks, masked=masked, samples=samples
    )
    warnings = learner.review_user_code(ranks if ranks.size > 1 else None)
    metrics = learn(learner, 2)
    state = [
        value for array in learner.state_dict().values() for value in array.astype(float).ravel().tolist()
    ]
    return {"states": ranks.gather(state), "metrics": metrics, "warnings": warnings}


if __name__ == "__main__":
    ranks = Ranks(detect_launcher())
    claim_device(0, 1)
    hand_over(
        {
            name: after_two_updates(case, ranks, "masked" in name)
            for name, case in json.loads(sys.argv[1]).items()
        }
    )
