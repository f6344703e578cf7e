"""Runs envs in actor processes, and turns their steps into rows for the replay buffer.

A rank has an `ActorPool` (pool.py) of `Actor` handles (actor.py). A driver decides what the envs do: `Collector`
(collector.py) for a round of training, and `EvaluationDriver` (evaluation.py) for evaluation. Its commands go over a
socket (channel.py) to each actor process (process.py), whose stepper (stepping/) executes them and answers with rows.
PettingZoo envs have drivers of their own, in games/.
The policy runs in the rank, so an actor process needs only NumPy and Gymnasium, on Python 3.10 or newer.
"""
