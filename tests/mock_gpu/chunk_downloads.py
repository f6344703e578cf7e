"""On the mock, under horovodrun: hands over the downloads of a chunk of one update, and of one of three."""

import os

import hvd_rl
from hvd_rl.agents.agent import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.training.device_plan import DevicePlan
from tests.mock_gpu import Counts
from tests.support.one_batch import BATCH, TASK, batches
from tests.support.result import hand_over

file = os.environ["MOCK_COUNTS"] = os.environ["MOCK_COUNTS"] + os.environ["HOROVOD_RANK"]
ranks = Ranks(detect_launcher())
placement = claim_device(ranks.local_rank, 1, deterministic=True)
from hvd_rl.training.learner import Learner  # noqa: E402
from hvd_rl.training.reducer import choose_reducer  # noqa: E402

config, plan = hvd_rl.load_config("cartpole"), DevicePlan.agree(ranks, placement)
learner = Learner(
    make_agent(config.agent).network(TASK, 1), config.optimizer, 9, plan, choose_reducer(ranks, placement)
)
chunk, downloads = tf.nest.map_structure(tf.constant, batches(replay_free=False)), []
for count in (1, 1, 3):
    before = Counts.read(file).downloads
    learner.learn(chunk, count, range(BATCH), BATCH, False)
    downloads.append(Counts.read(file).downloads - before)
hand_over(downloads[1:])
