"""Checks `evaluate --dataset` against exact values: how often its interval holds the true lift, and its verdicts.

    python benchmarks/verdicts.py [--runs DIR] [--logs N] [--problem NAME]

For each of two problems it trains good, bad and diverged policies on one log, and judges them on N others.
Runs and estimates that are finished are not repeated.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import subscriber_log
from harness import BIN, call

import hvd_rl

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import pump_log

_BRIEF = [
    "cluster.threads=1",
    "train.pick_policy=false",
    "train.updates=2000",
    "optimizer.decay_updates=2000",
]
_UNSCALED = ["agent.scale_rewards=false", "agent.layer_norm=false", "agent.dueling=false"]
POLICIES = {
    "bold": _BRIEF,
    "cautious": [*_BRIEF, "agent.behaviour_weight=0.3"],
    "clone": [*_BRIEF, "agent.name=bc", "train.updates=500"],
    "median": [*_BRIEF, *_UNSCALED, "agent.name=bcq", "agent.huber_delta=1"],
    "diverged": [
        *_BRIEF,
        *_UNSCALED,
        "agent.name=dqn",
        "agent.target_step=1",
        "optimizer.learning_rate=0.03",
    ],
    "untrained": [*_BRIEF, "agent.name=dqn", "train.updates=1"],
}
PROBLEMS = {"pumps": pump_log, "subscribers": subscriber_log}
_LEAST_COVERAGE = 0.85


def train_policies(problem: ModuleType, folder: Path, log: Path) -> dict[str, float]:
    """Trains each of `POLICIES` on the log, and returns their true lifts by run folder."""
    true_lifts = {}
    for name, settings in POLICIES.items():
        run = folder / name
        hvd_rl.train(hvd_rl.load_config("offline", [f"dataset.path={log}", *problem.COLUMNS, *settings]), run)
        choices = pump_log.choices(hvd_rl.load_policy(run), problem)
        true_lifts[str(run)] = problem.value(choices) - problem.value(problem.logger())
    return true_lifts


def judged(problem: ModuleType, folder: Path, log_count: int) -> Iterator[dict[str, Any]]:
    """Yields the result for each pair of a policy and a log, with the `true` lift and the name of the `log`."""
    folder.mkdir(parents=True, exist_ok=True)
    logs = [folder / f"log-{seed}.csv" for seed in range(log_count + 1)]
    for seed, log in enumerate(logs):
        pump_log.write_table(log, problem.make_log(seed))
    training_log, *other_logs = logs
    true_lifts = train_policies(problem, folder, training_log)
    for log in other_logs:
        results_file = log.with_suffix(".json")
        if not results_file.exists():
            results_file.write_text(
                call([BIN / "hvd-rl", "evaluate", *true_lifts, "--dataset", log, "--json"])
            )
        for result in json.loads(results_file.read_text()):
            yield result | {"true": true_lifts[result["run"]], "log": log.name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs/verdicts"))
    parser.add_argument("--logs", type=int, default=2)
    parser.add_argument("--problem", choices=PROBLEMS, help="default: both")
    arguments = parser.parse_args()
    problems = [PROBLEMS[arguments.problem]] if arguments.problem else list(PROBLEMS.values())

    covered = 0
    wrong_sign = 0
    verdicts = []
    for problem in problems:
        for pair in judged(problem, arguments.runs / problem.__name__, arguments.logs):
            line = (
                "{run} on {log}: true {true:+.1f}, estimated {lift:+.1f} ({lift_low:+.1f} to {lift_high:+.1f}), "
                "{verdict}".format(**pair)
            )
            if pair["lift_low"] <= pair["true"] <= pair["lift_high"]:
                covered += 1
            else:
                line += " MISSED"
            if pair["verdict"] == ("worse" if pair["true"] > 0 else "better"):
                wrong_sign += 1
            verdicts.append(pair["verdict"])
            print(line, flush=True)
    tally = ", ".join(f"{verdicts.count(word)} {word}" for word in ("better", "worse", "unknown"))
    print(
        f"the interval holds the true lift in {covered} of {len(verdicts)} pairs; {tally}; "
        f"{wrong_sign} of the wrong sign"
    )
    if wrong_sign or covered < _LEAST_COVERAGE * len(verdicts):
        sys.exit(1)


if __name__ == "__main__":
    main()
