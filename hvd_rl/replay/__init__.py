"""A rank's replay buffer, the samplers that draw from it, and the way of a batch to the learner."""
