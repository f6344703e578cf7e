"""How much `checkpoint.mirror` slows the `atari` preset, with an S3 server on loopback that shares its cores.

    python benchmarks/mirror.py [--pairs 4] [--every 8] [KEY=VALUE]...

Runs with and without a mirror take turns. Each is timed from its first checkpoint to its third, which spans two
whole uploads. It takes under four minutes, and needs the extra `dev`.
"""

import argparse
import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import fsspec
from harness import machine, spread

import hvd_rl

SETTINGS = ["train.warmup_env_steps=256", "evaluation.episodes=0"]


@contextlib.contextmanager
def s3_server() -> Iterator[fsspec.AbstractFileSystem]:
    """Yields a client. The keys are dummies, and no client asks a cloud's metadata address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.1)
            client = fsspec.filesystem("s3")
            client.mkdir("bucket")
            yield client
        finally:
            server.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Mark(NamedTuple):
    seconds: float
    env_steps: int


class Stopwatch:
    """A callback that notes the time of each checkpoint, and stops the job at the third."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []

    def on_checkpoint(self, path: Path) -> bool:
        manifest = json.loads((path / "manifest.json").read_bytes())["checkpoint"]
        self.marks.append(Mark(time.perf_counter(), manifest["progress"]["env_steps"]))
        return len(self.marks) >= 3


def steps_per_second(settings: list[str]) -> float:
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as output:
        hvd_rl.train(hvd_rl.load_config("atari", settings), folder, callbacks=[stopwatch])
    if "warning" in output.getvalue():
        sys.exit(output.getvalue())
    first, _, third = stopwatch.marks[:3]
    return (third.env_steps - first.env_steps) / (third.seconds - first.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument(
        "--every", type=float, default=8, help="seconds between checkpoints; the default is 300"
    )
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    settings = [*SETTINGS, f"checkpoint.every_seconds={options.every}", *options.overrides]
    plain_rates = []
    mirrored_rates = []
    with s3_server() as client:
        for pair in range(options.pairs):
            with_mirror = [*settings, f"checkpoint.mirror=s3://bucket/{pair}"]
            if pair % 2:  # each goes first in half of the pairs
                plain_rates.append(steps_per_second(settings))
                mirrored_rates.append(steps_per_second(with_mirror))
            else:
                mirrored_rates.append(steps_per_second(with_mirror))
                plain_rates.append(steps_per_second(settings))
        megabytes = client.du("bucket/0") / 1e6
    slowdowns = [
        100 * (1 - mirrored / plain) for plain, mirrored in zip(plain_rates, mirrored_rates, strict=True)
    ]
    print(f"{machine()}; a checkpoint every {options.every:g} s; a mirror holds {megabytes:.0f} MB")
    print(f"without a mirror: {spread(plain_rates, '.0f')} steps/s")
    print(f"with a mirror: {spread(mirrored_rates, '.0f')} steps/s")
    print(f"slower by {spread(slowdowns, '.1f')} %")


if __name__ == "__main__":
    main()
