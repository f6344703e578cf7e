"""How close 16 actors come to the ideal rate on an env that sleeps, while DQN trains; and an actor's memory.

python benchmarks/slow_env.py [key=value ...]

The exit status is 1 if a target is missed. Run it on an idle machine.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

ACTORS = 16
STEP_SECONDS = 0.02
ENV_STEPS = 12_800
LEAST_SHARE = 0.85
MOST_ACTOR_MB = 100


class SlowCartPole(gym.Wrapper):
    def __init__(self, seconds: float = STEP_SECONDS) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._seconds = seconds

    def step(self, action: int) -> Any:
        time.sleep(self._seconds)
        return super().step(action)


def slow_cartpoles(num_envs: int, seconds: float = STEP_SECONDS) -> gym.vector.VectorEnv:
    """Returns the same simulator as a vector env, whose copies all take their step in that time."""

    class Slow(gym.vector.VectorWrapper):
        def step(self, actions: Any) -> Any:
            time.sleep(seconds)
            return super().step(actions)

    return Slow(gym.make_vec("CartPole-v1", num_envs))


def train(run: Path, overrides: list[str]) -> dict[int, int]:
    """Runs the cartpole preset on the slow env. Returns the most resident bytes seen of each actor."""
    import psutil  # here, because actors load this file and their memory is what is measured

    settings = [f"env.factory={__file__}:SlowCartPole", f"actors.envs={ACTORS}", "evaluation.episodes=0"]
    command = [sys.executable, "-m", "hvd_rl", "train", "cartpole", "--run", str(run), *settings]
    resident: dict[int, int] = {}
    with subprocess.Popen([*command, f"train.env_steps={ENV_STEPS}", *overrides], stdout=sys.stderr) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(job.pid).children():
                    if "# hvd_rl actor" in " ".join(child.cmdline()):
                        resident[child.pid] = max(resident.get(child.pid, 0), child.memory_info().rss)
            time.sleep(0.5)
    if job.returncode:
        sys.exit(job.returncode)
    return resident


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        resident = train(Path(folder), sys.argv[1:])
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    # After the first updates, which compile the learner, and before the last, which follow the last step.
    learning = list({line["env_steps"]: line for line in reversed(list(lines)) if line["updates"]}.values())
    if len(learning) < 2:
        sys.exit("error: train.env_steps: the run ended too soon after its warm-up to be measured.")
    last, first = learning[0], learning[-1]
    steps, updates, seconds = (last[key] - first[key] for key in ("env_steps", "updates", "seconds"))
    rate, ideal, megabytes = steps / seconds, len(resident) / STEP_SECONDS, max(resident.values()) / 1e6
    print(
        f"{len(resident)} actors, {1000 * STEP_SECONDS:g} ms a step: {steps:,} steps and {updates:,} updates "
        f"in {seconds:.1f} s\n"
        f"rate          {rate:.0f} steps/s, {rate / ideal:.1%} of the ideal {ideal:.0f} "
        f"(target: at least {LEAST_SHARE:.0%})\n"
        f"actor memory  {megabytes:.0f} MB resident, the largest (target: under {MOST_ACTOR_MB} MB)"
    )
    sys.exit(0 if rate >= LEAST_SHARE * ideal and megabytes < MOST_ACTOR_MB else 1)


if __name__ == "__main__":
    main()
