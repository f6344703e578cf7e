"""Decides what a command means in a folder that already holds a run. `plan.py` has the decision."""
