"""Runs exported models with hvd_rl out of reach. Arguments: the folders that hold them, with their inputs."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

sys.modules["hvd_rl"] = None  # importing it now raises
inputs_by_folder = {Path(name): dict(np.load(Path(name, "inputs.npz"))) for name in sys.argv[1:]}
for folder, inputs in inputs_by_folder.items():
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    names = [output.name for output in session.get_outputs()]
    np.savez(folder / "onnx.npz", **dict(zip(names, session.run(names, inputs), strict=True)))

assert "tensorflow" not in sys.modules
import tensorflow as tf  # noqa: E402

for folder, inputs in inputs_by_folder.items():
    model = tf.saved_model.load(str(folder / "model"))
    tensors = {name: tf.constant(array) for name, array in inputs.items()}
    outputs = model.signatures["serving_default"](**tensors)
    np.savez(folder / "savedmodel.npz", **{name: value.numpy() for name, value in outputs.items()})
