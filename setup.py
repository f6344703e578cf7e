from pathlib import Path

from setuptools import find_packages, setup

EXTRAS = {
    # cuDNN 9.11 drops Pascal and Volta, such as the V100.
    "gpu": ["tensorflow[and-cuda]", "nvidia-cudnn-cu12<9.11"],
    "atari": ["ale-py>=0.12.1"],
    "minatar": ["minatar>=1.0.15"],
    "box2d": ["box2d>=2.3.10", "pygame-ce>=2.5"],
    "onnx": ["tf2onnx>=1.17", "onnx>=1.19", "onnxruntime>=1.20"],
    "mujoco": ["gymnasium[mujoco]"],
    "pettingzoo": ["pettingzoo>=1.25"],
    "s3": ["s3fs>=2025.2"],
    "hf": ["huggingface_hub>=0.30"],
    "excel": ["openpyxl>=3.1"],
    "mlflow": ["mlflow-skinny>=3.12", "sqlalchemy>=2", "alembic>=1.13"],  # 3.8 fails on SQLAlchemy 2.1
    "wandb": ["wandb>=0.20"],
    "video": ["av>=14", "pygame-ce>=2.5"],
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
    "mpe2>=1.2",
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
    "uv",  # installs the lowest versions that this file allows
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
        "hvd_rl.cluster.horovod": ["*/*.h", "*/*.cc"],
        "hvd_rl.experiments.explanation": ["*.html"],
        "hvd_rl.experiments.report": ["*.html"],
        "hvd_rl.presets": ["*.yaml"],
    },
    install_requires=[
        "tensorflow>=2.19.1,<2.23",  # 2.19.1 is the newest whose TPU build can load libtpu
        "keras>=3.10,<4",
        "tensorflow-datasets>=4.9.10",
        "tensorflow-metadata>=1.17.2,<1.18",  # later ones need protobuf 6 without saying so, which TensorFlow 2.19 bars
        "ml_dtypes>=0.5.1,!=0.7.0",  # which takes most of a second to import
        "tensorboard>=2.19",
        "gymnasium>=1.1,<2",
        "numpy>=2",
        "pydantic>=2.7,<3",
        "ruamel.yaml>=0.18",
        "chardet>=7.8,<8",
        "requests>=2.33",  # TensorFlow imports it, and older ones warn about this chardet
        "python-dateutil>=2.8.2",
        "xxhash>=3",
        "typer>=0.16",
        "rich>=13",
        "tqdm>=4.66",
        "psutil>=6",
        "cloudpickle>=3",
        "filelock>=3.13",
        "fsspec>=2025.2",
        "google-crc32c>=1.5",
        "protobuf>=5.28.1",
        "lz4>=4.3",
        "h5py>=3.11",
        "msgpack>=1.0.5",
        "pillow>=10",
        "pyarrow>=18",
        "scipy>=1.15",
        "matplotlib>=3.9",
        "jinja2>=3.1",
        # Horovod's launcher imports distutils, which only setuptools provides from Python 3.12.
        "setuptools>=65",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["hvd-rl = hvd_rl.cli.main:main"]},
)
