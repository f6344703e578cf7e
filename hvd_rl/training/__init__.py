"""The round loop, the learner, evaluation, checkpoints and the run folder. Internal."""
