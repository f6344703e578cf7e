"""A rank's replay buffer, the samplers that draw from it, and the pipeline that takes batches to the learner.

`buffer.py` holds the rows. A `Sampler` chooses a round's samples from them:

    agent         feed-forward          recurrent
    off-policy    replay_sampler.py     sequence_replay.py
    on-policy     rollout_sampler.py    sequence_rollouts.py

`input_pipeline.py` then gathers those samples' observations while the learner works.
"""
