import pytest


def slow(*values):
    """An opt-in case of a test whose other cases always run."""
    return pytest.param(*values, marks=pytest.mark.slow)
