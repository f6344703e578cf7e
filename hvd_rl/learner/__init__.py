"""Turns batches into updates of the weights, on one device or several. Start at `update.py`."""
