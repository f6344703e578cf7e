"""Fixtures for the tests of datasets."""

import pytest


@pytest.fixture
def table(tmp_path):
    """Returns a function that writes a text table, whose rows are separated by a slash between spaces."""

    def write(rows, name="log.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(rows.replace(" / ", "\n") + "\n")
        return tmp_path / name

    return write
