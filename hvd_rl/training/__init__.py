"""A training job, from `launch.py`, which joins the ranks, to `rounds.py`, which has the loop."""
