"""Builds Horovod against the installed TensorFlow. Internal."""
