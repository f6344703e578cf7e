"""Turns batches into updates of the weights, on one device or several. Internal."""
