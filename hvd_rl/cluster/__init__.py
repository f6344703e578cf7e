"""Ranks, collectives, devices and threads; building Horovod. Internal."""
