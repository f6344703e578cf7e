from pathlib import Path

from setuptools import find_packages, setup

EXTRAS = {
    "gpu": ["tensorflow[and-cuda]"],
    "atari": ["ale-py>=0.11.2"],
    "minatar": ["minatar>=1.0.15"],
    "box2d": ["box2d>=2.3.10", "pygame-ce"],
    "onnx": ["tf2onnx>=1.17", "onnx", "onnxruntime"],
    "mujoco": ["gymnasium[mujoco]"],
    "s3": ["s3fs>=2025.1"],
    "excel": ["openpyxl>=3.1"],
    "mlflow": ["mlflow-skinny>=3", "sqlalchemy", "alembic"],
    "wandb": ["wandb>=0.20"],
    "video": ["av>=14", "pygame-ce"],
}
EXTRAS["dev"] = [
    *(requirement for name, extra in EXTRAS.items() if name != "gpu" for requirement in extra),
    "envpool",
    "flask",  # these two serve moto's S3 on loopback
    "flask-cors",
    "hypothesis",
    "ipykernel",
    "import-linter",
    "kubernetes-validate",
    "minigrid",
    "moto[s3]>=5",
    "mypy",
    "nvidia-cuda-nvcc-cu12",  # XLA's GPU compiler needs its ptxas, also on the mock driver
    "nbclient",
    "optuna",
    "pandas",
    "playwright",
    "polars",
    "popgym",
    "pytest",
    "pytest-xdist",
    "ruff",
    "types-psutil",
    "types-python-dateutil",
]

setup(
    name="hvd_rl",
    version="0.2.0",
    description="Data-parallel DQN and offline RL on Horovod and TensorFlow",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",
    packages=[*find_packages(include=["hvd_rl", "hvd_rl.*"]), "hvd_rl.presets"],
    package_dir={"hvd_rl": "hvd_rl", "hvd_rl.presets": "configs"},
    package_data={
        "hvd_rl": ["py.typed"],
        "hvd_rl.cluster.horovod": ["direct/*.h", "direct/*.cc"],
        "hvd_rl.experiments.report": ["*.html"],
        "hvd_rl.presets": ["*.yaml"],
    },
    install_requires=[
        "tensorflow>=2.20,<2.23",  # 2.20 is the newest for TPUs
        "keras>=3.10,<4",
        "tensorflow-datasets>=4.9.10",
        "ml_dtypes!=0.7.0",  # which takes most of a second to import
        "tensorboard",
        "gymnasium>=1.1,<2",
        "numpy>=2",
        "pydantic>=2.7,<3",
        "ruamel.yaml>=0.18",
        "charset-normalizer>=3.3",
        "python-dateutil",
        "xxhash>=3",
        "typer>=0.16",
        "rich",
        "tqdm",
        "psutil",
        "cloudpickle>=3",
        "filelock",
        "fsspec>=2025.1",
        "google-crc32c",
        "protobuf",
        "lz4",
        "h5py",
        "msgpack",
        "pillow",
        "pyarrow",
        "scipy>=1.15",
        "matplotlib>=3.9",
        "jinja2>=3.1",
        # Horovod's launcher imports distutils, which only setuptools provides from Python 3.12.
        "setuptools",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["hvd-rl = hvd_rl.cli.main:main"]},
)
