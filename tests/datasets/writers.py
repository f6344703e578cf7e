"""Small files for layouts that the samples lack, written with the libraries that the real writers use."""

import base64
import gzip
import io
import json
import pickle

import h5py
import lz4.frame
import numpy as np


def write_gzip(file, data):
    file.write_bytes(gzip.compress(data))


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def write_hdf5(file, arrays):
    with h5py.File(file, "w") as root:
        for key, value in arrays.items():
            root[key] = value
    return file


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def packed(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()
