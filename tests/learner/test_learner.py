import time

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from tests.programs.halting import outcomes
from tests.programs.one_batch import CPU, TASK, batches, learner_of
from tests.support.jobs import run_script
from tests.support.marks import slow


@pytest.mark.parametrize(
    ("name", "ranks", "eager"),
    [
        slow("dqn", 1, False),
        ("dqn", 1, True),
        ("ppo", 1, False),
        slow("dqn", 2, False),
        slow("ppo", 2, False),
    ],
)
def test_the_masked_loop_of_gpus_halts_where_the_plain_one_does_with_the_same_weights(name, ranks, eager):
    """On two ranks, also under op determinism. XLA fuses the two loops differently, which may change a last bit."""
    if ranks == 1:
        plain, masked = (outcomes(name, Ranks(), masked, eager) for masked in (False, True))
    else:
        plain, masked = run_script("halting.py", name, ranks=ranks)[name]
    for (*flags, numbers), (*plain_flags, plain_numbers) in zip(masked, plain, strict=True):
        assert flags == plain_flags
        np.testing.assert_allclose(
            numbers, plain_numbers, rtol=0 if eager else 1e-5, atol=0 if eager else 1e-7
        )
    not_finite = "the loss on rank 1" if ranks > 1 else "the loss"
    expected = {  # updates, stop, max_kl exceeded, not finite, moves of the target
        "dqn": [
            *([3, False, False, None, 1], [2, False, False, None, 2], [1, True, False, None, 3]),
            *([3, False, False, None, 4], [2, False, False, not_finite, 5]),
        ],
        "ppo": [[3, False, False, None, 0], [2, False, True, None, 0], [3, False, False, None, 0]],
    }
    assert [outcome[:-1] for outcome in masked] == expected[name]


def test_the_time_of_the_allreduce_leaves_out_the_backward_pass(monkeypatch):
    tf = import_tensorflow()
    from hvd_rl.learner.allreduce import NegotiatedSum
    from hvd_rl.learner.strategy import Strategy
    from hvd_rl.learner.xla_plan import Execution

    def after(seconds, tensor):
        late = tf.numpy_function(lambda array: time.sleep(seconds) or array, [tensor], tensor.dtype)
        return tf.ensure_shape(late, tensor.shape)

    @tf.custom_gradient
    def slow_backwards(losses):
        return tf.identity(losses), lambda upstream: after(2, upstream)

    def loss(networks, *arguments):
        result = networks.online.agent.loss(networks, *arguments)
        return result._replace(losses=slow_backwards(result.losses))

    def allreduce(tensor):
        return after(0.2, tensor)

    allreduce.description = "slowly"
    # Naming a loss keeps the gradient out of XLA, as it is for a large network.
    config = hvd_rl.load_config("cartpole", ["agent.loss=elsewhere:loss"])
    chunk = tf.nest.map_structure(tf.constant, batches(replay_free=False))
    monkeypatch.setattr("hvd_rl.plugins.losses.load_callable", lambda *_: loss)
    _, loop = learner_of(config, TASK, Strategy(Execution(CPU), NegotiatedSum(Ranks(), allreduce, CPU)))
    outcome = loop.run(chunk, 1, False)
    assert 0.15 < outcome.allreduce_seconds < 1.5
