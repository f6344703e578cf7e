"""d3rlpy's discrete CQL, MLP 256x256, batch 64. Prints updates per second.

d3rlpy_cql.py LOG.npz THREADS UPDATES
"""

import sys
import time

import d3rlpy
import numpy as np
import torch

torch.set_num_threads(int(sys.argv[2]))
log = np.load(sys.argv[1])
dataset = d3rlpy.dataset.MDPDataset(log["observations"], log["actions"], log["rewards"], log["terminals"])
encoder = d3rlpy.models.VectorEncoderFactory([256, 256])
cql = d3rlpy.algos.DiscreteCQLConfig(
    batch_size=64, encoder_factory=encoder, target_update_interval=100
).create()
cql.build_with_dataset(dataset)


def seconds_for(updates: int) -> float:
    began = time.perf_counter()
    for _ in range(updates):
        cql.update(dataset.sample_transition_batch(64))
    return time.perf_counter() - began


seconds_for(100)
print(int(sys.argv[3]) / seconds_for(int(sys.argv[3])))
