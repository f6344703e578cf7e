"""Makes envs, and reads their spaces, masks and metrics.

Start at recipe.py and environments.py. Actors import this package, so apart from from_config.py it needs only NumPy
and Gymnasium, on Python 3.10 or newer.
"""
