"""On the mock, under horovodrun: hands over the downloads of a chunk of one update, and of one of three."""

import os

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.training.device_plan import DevicePlan
from tests.mock_gpu import Counts
from tests.programs.one_batch import TASK, batches, learner_of
from tests.programs.result import hand_over

file = os.environ["MOCK_COUNTS"] = os.environ["MOCK_COUNTS"] + os.environ["HOROVOD_RANK"]
ranks = Ranks(detect_launcher())
placement = claim_device(ranks.local_rank, 1, deterministic=True)
from hvd_rl.training.strategy_choice import choose_strategy  # noqa: E402

config = hvd_rl.load_config("cartpole")
_, loop = learner_of(config, TASK, choose_strategy(config, ranks, DevicePlan.agree(ranks, placement)))
chunk, downloads = tf.nest.map_structure(tf.constant, batches(replay_free=False)), []
for count in (1, 1, 3):
    before = Counts.read(file).downloads
    loop.run(chunk, count, False)
    downloads.append(Counts.read(file).downloads - before)
hand_over(downloads[1:])
