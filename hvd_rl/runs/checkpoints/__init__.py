"""Writes checkpoints, and reads them back on any number of ranks.

    RUN/checkpoints/
        000007/manifest.json          the settings, the counters, each part's state, and the digest of every file below
        000007/learner.npz            the weights and the optimizer's state
        000007/priorities-R.npz.lz4   rank R's priorities, with prioritized replay
        replay/ID.npz.lz4             rows of the replay buffer, written once and shared by all checkpoints

The manifest is written last, and a checkpoint exists from that moment. So a job that dies at any point leaves its
earlier checkpoints whole.

`manifests.py` defines what a checkpoint holds, `writing.py` takes one, `recovery.py` chooses the one to resume from,
and `replay_segments.py` saves and restores the replay buffer.
"""
