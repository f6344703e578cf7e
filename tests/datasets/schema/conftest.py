"""Fixtures for the tests of schemas."""

import numpy as np
import pytest

from tests.datasets.schema.played import played
from tests.datasets.writers import write_hdf5


@pytest.fixture
def steps():
    return played()


@pytest.fixture(params=["csv", "npz", "h5"])
def save(request, tmp_path):
    """Returns a function that writes a frame as a table or as arrays, whose observation is its column `x`."""

    def write(frame, name="log"):
        file = tmp_path / f"{name}.{request.param}"
        if request.param == "csv":
            frame.to_csv(file, index=False)
            return file
        arrays = {column: frame[column].to_numpy() for column in frame}
        for column, key in [("x", "observations"), ("next_x", "next_observations")]:
            if column in arrays:
                arrays[key] = arrays.pop(column)[:, None]
        if request.param == "h5":
            return write_hdf5(file, arrays)
        np.savez(file, **arrays)
        return file

    return write
