import time

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from tests.support.one_batch import BATCH, TASK, batches


def test_the_time_of_the_allreduce_leaves_out_the_backward_pass():
    tf = import_tensorflow()
    from hvd_rl.agents.losses import built_in_loss
    from hvd_rl.training.learner import Learner

    def after(seconds, tensor):
        late = tf.numpy_function(lambda array: time.sleep(seconds) or array, [tensor], tensor.dtype)
        return tf.ensure_shape(late, tensor.shape)

    @tf.custom_gradient
    def slow_backwards(losses):
        return tf.identity(losses), lambda upstream: after(2, upstream)

    def loss(*arguments):
        result = built_in_loss("dqn")(*arguments)
        return result._replace(losses=slow_backwards(result.losses))

    ranks = Ranks()
    ranks.size, ranks.sum = 2, lambda tensor: after(0.2, tensor)
    # Naming a loss keeps the gradient out of XLA, as it is for a large network.
    config = hvd_rl.load_config("cartpole", ["agent.loss=elsewhere:loss"])
    chunk = tf.nest.map_structure(tf.constant, batches(replay_free=False))
    outcome = Learner(config, TASK, 1, 100, ranks, loss).learn(chunk, 1, range(BATCH), BATCH, False)
    assert 0.15 < outcome.allreduce_seconds < 1.5
