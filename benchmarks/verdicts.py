"""Checks offline policies and their verdicts against exact values, with default settings.

    python benchmarks/verdicts.py [PART]... [--runs DIR] [--jobs N]

null    how often the verdict is `better` on 100 logs in which no action matters
gains   the share of the possible gain that the presets win on five problems, over three seeds
pairs   how often the interval holds the true lift, for good and bad policies on logs of three kinds
expert  the continuous presets on a Pendulum log of an expert alone
cost    the time of a verdict, and the memory of `predict`

Without a part, it runs all. What is finished in --runs is not repeated. It fails if a target is missed.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import BIN, call, machine
from problems import PROBLEMS, pendulum_expert
from problems.debt_collection import REGIONS
from problems.null_logs import has_price, null_log
from problems.problem import LOGGERS, Columns, Problem, QuantityProblem
from problems.pumps import pump_log

import hvd_rl

_SEEDS = (6, 7, 8)  # The `offline` preset was tuned on lower ones.
_LOGS_OF_EACH_KIND = 2
_LEAST_SHARES = {"collections": 0.65, "pricing": 0.75}
_ONE_THREAD = "cluster.threads=1"
# Policies beside the presets' own, for `pairs`. They are not meant to be good.
_BRIEF = ["train.pick_policy=false", "train.updates=1000", "optimizer.decay_updates=1000"]
_OTHER_POLICIES = {
    "offline": {
        "clone": [*_BRIEF, "agent.name=bc"],
        "mild": [*_BRIEF, "agent.behaviour_weight=0.05"],
        "untrained": [*_BRIEF, "agent.name=dqn", "train.updates=1"],
    },
    "offline-continuous": {
        "clone": [*_BRIEF, "agent.name=bc", "agent.hidden_units=[64,64]"],
        "mild": [*_BRIEF, "agent.advantage_weight=3", "agent.hidden_units=[64,64]"],
        "td3-bc": [*_BRIEF, "agent.name=td3_bc", "agent.q_weight=2.5", "agent.hidden_units=[64,64]"],
    },
}


class Finding(NamedTuple):
    text: str
    is_met: bool = True


class Bench(NamedTuple):
    folder: Path
    jobs: int
    null_logs: int

    def each(self, task: Callable[..., Any], cases: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Returns `task(folder, *case)` for each case, from a file if it has run before."""
        with multiprocessing.get_context("spawn").Pool(self.jobs, maxtasksperchild=10) as pool:
            return pool.starmap(_once, [(task, self.folder, case) for case in cases], chunksize=1)


def _once(task: Callable[..., Any], folder: Path, case: tuple[Any, ...]) -> Any:
    file = folder / f"{'-'.join([task.__name__, *map(str, case)])}.json"
    if not file.exists():
        with file.with_suffix(".log").open("w") as log, contextlib.redirect_stderr(log):
            file.write_text(json.dumps(task(folder, *case)))
    return json.loads(file.read_text())


def _written(file: Path, columns: Columns) -> Path:
    pump_log.write_table(file, columns)
    return file


def _trained(preset: str, log: Path, run: Path, settings: Sequence[str] = ()) -> dict[str, Any]:
    return hvd_rl.train(hvd_rl.load_config(preset, [f"dataset.path={log}", _ONE_THREAD, *settings]), run)


# null


def judge_null(folder: Path, number: int) -> dict[str, Any]:
    first = null_log(number, 0, 6000)
    month = null_log(number, 1, 500)
    shuffled = np.random.default_rng(number).permutation(6500)
    grown = {name: np.append(first[name], month[name])[shuffled] for name in first}
    logs = {"training": first, "grown": grown, "fresh": null_log(number, 2, 6500)}
    files = {name: _written(folder / f"null-{number}-{name}.csv", log) for name, log in logs.items()}
    run = folder / f"null-{number}"
    summary = _trained("offline-continuous" if has_price(number) else "offline", files["training"], run)
    return {"picked": summary["picked"]} | {name: hvd_rl.evaluate(run, file) for name, file in files.items()}


def null(bench: Bench) -> Iterator[Finding]:
    results = bench.each(judge_null, [(number,) for number in range(bench.null_logs)])
    for log in ("training", "grown", "fresh"):
        verdicts = Counter(result[log]["verdict"] for result in results)
        text = f"on the {log} log, {verdicts['better']} of {len(results)} are better and {verdicts['worse']} worse"
        yield Finding(text, verdicts["better"] <= 0.05 * len(results))
    cautious = sum(not result["picked"]["evidence"] for result in results)
    yield Finding(f"{cautious} of {len(results)} runs pick their most cautious policy")


# gains


def train_default(folder: Path, name: str, seed: int) -> dict[str, float]:
    problem = PROBLEMS[name]
    log = _written(folder / f"{name}-{seed}.csv", problem.log("noisy", seed))
    _trained(problem.preset, log, folder / f"{name}-{seed}", [f"seed={seed}"])
    policy = hvd_rl.load_policy(folder / f"{name}-{seed}")
    logged = problem.value(problem.logger("noisy"))
    result = {"share": (problem.value(problem.policy_of(policy)) - logged) / (problem.value() - logged)}
    if name == "collections":
        rows = problem.log("noisy", 100)
        decisions = np.stack(
            [policy.act(rows | {"region": np.full(len(rows["region"]), each)}) for each in REGIONS]
        )
        result["by_region"] = float((decisions != decisions[0]).any(0).mean())
    return result


def gains(bench: Bench) -> Iterator[Finding]:
    cases = [(name, seed) for name in PROBLEMS for seed in _SEEDS]
    results = dict(zip(cases, bench.each(train_default, cases), strict=True))
    for name in PROBLEMS:
        shares = [results[name, seed]["share"] for seed in _SEEDS]
        text = f"{name}: {np.mean(shares):.1%} of the possible gain ({', '.join(f'{share:.0%}' for share in shares)})"
        yield Finding(text, np.mean(shares) >= _LEAST_SHARES.get(name, -0.05) and min(shares) >= -0.05)
    changed = np.mean([results["collections", seed]["by_region"] for seed in _SEEDS])
    yield Finding(
        f"collections: {changed:.1%} of the decisions differ between any two regions", changed < 0.1
    )


# pairs


def train_others(folder: Path, name: str) -> list[str]:
    preset = PROBLEMS[name].preset
    for policy, settings in _OTHER_POLICIES[preset].items():
        _trained(preset, folder / f"{name}-{_SEEDS[0]}.csv", folder / f"{name}-{policy}", settings)
    return [f"{name}-{policy}" for policy in (*_SEEDS, *_OTHER_POLICIES[preset])]


def judge_pairs(folder: Path, name: str, kind: str, number: int) -> list[dict[str, Any]]:
    problem = PROBLEMS[name]
    runs = [folder / run for run in _once(train_others, folder, (name,))]
    log = _written(
        folder / f"{name}-{kind}-{number}.csv", problem.log(kind, 10 + 10 * LOGGERS.index(kind) + number)
    )
    start = _judged_start(problem, kind)
    logged = start @ problem.state_values(problem.logger(kind))
    possible = start @ problem.state_values() - logged
    results = hvd_rl.evaluate(runs, log, overrides=[_ONE_THREAD])
    for result in results:
        true = start @ problem.state_values(problem.policy_of(hvd_rl.load_policy(result["run"]))) - logged
        result |= {"true": true, "share": true / possible, "kind": kind, "problem": name}
    return results


def _judged_start(problem: Problem, kind: str) -> np.ndarray:
    """No pump begins after a change of the logger, so a verdict is on the fleet as it stood then."""
    if problem.name != "pumps" or kind != "changed":
        return problem.start
    moves = np.einsum("sa,san->sn", problem.logger("noisy"), pump_log.MOVE)
    return problem.start @ np.linalg.matrix_power(moves, problem.weeks // 2)


def pairs(bench: Bench) -> Iterator[Finding]:
    bench.each(train_default, [(name, seed) for name in PROBLEMS for seed in _SEEDS])
    bench.each(train_others, [(name,) for name in PROBLEMS])
    cases = [
        (name, kind, number) for name in PROBLEMS for kind in LOGGERS for number in range(_LOGS_OF_EACH_KIND)
    ]
    results = [result for results in bench.each(judge_pairs, cases) for result in results]
    verdicts = Counter(result["verdict"] for result in results)
    wrong = sum(result["verdict"] == ("worse" if result["true"] > 0 else "better") for result in results)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    yield Finding(f"{len(results)} pairs: {tally}; {wrong} of the wrong sign", not wrong)

    estimated = [result for result in results if result["lift"] is not None]
    yield Finding(
        f"{len(estimated)} have an interval; the log does not cover the others", len(estimated) >= 100
    )
    groups = {"all": estimated}
    groups["continuous"] = [
        result for result in estimated if isinstance(PROBLEMS[result["problem"]], QuantityProblem)
    ]
    groups |= {
        name: [result for result in estimated if name in (result["kind"], result["problem"])]
        for name in (*LOGGERS, *PROBLEMS)
    }
    for name, group in groups.items():
        held = sum(result["lift_low"] <= result["true"] <= result["lift_high"] for result in group)
        has_target = name in ("all", "continuous")
        yield Finding(
            f"{name}: the interval holds the truth in {held} of {len(group)}",
            not has_target or held >= 0.9 * len(group),
        )

    good = [result["verdict"] for result in results if result["share"] >= 0.5]
    text = f"{good.count('better')} of the {len(good)} that win half of the possible gain are better"
    yield Finding(text, good.count("better") >= len(good) / 2)
    covered = [
        result["verdict"] for result in results if result["share"] >= 0.5 and result["kind"] != "rigid"
    ]
    yield Finding(f"without the rigid logs, {covered.count('better')} of {len(covered)}")
    mistaken = {
        (r["problem"], r["kind"]) for r in results if bool(r["logger_changed"]) != (r["kind"] == "changed")
    }
    yield Finding(
        f"changes of the logger that were missed or imagined: {sorted(mistaken) or 'none'}", not mistaken
    )


# expert


def imitate_expert(folder: Path, preset: str) -> float:
    log = folder / f"expert-for-{preset}.npz"
    np.savez(log, **pendulum_expert.play(pendulum_expert.expert, range(100)))
    _trained(preset, log, folder / f"expert-{preset}")
    policy = hvd_rl.load_policy(folder / f"expert-{preset}")
    return pendulum_expert.score(lambda observation: policy.act(observation[None])[0])


def expert(bench: Bench) -> Iterator[Finding]:
    generator = np.random.default_rng(0)
    worst = pendulum_expert.score(lambda _: generator.uniform(-2, 2, 1))
    best = pendulum_expert.score(pendulum_expert.expert)
    presets = ("offline-continuous", "offline-td3-bc")
    for preset, score in zip(
        presets, bench.each(imitate_expert, [(preset,) for preset in presets]), strict=True
    ):
        text = f"{preset} scores {score:.0f}, the expert {best:.0f} and random actions {worst:.0f}"
        yield Finding(text, score >= best - 0.1 * (best - worst))


# cost


def cost(bench: Bench) -> Iterator[Finding]:
    bench.each(train_default, [("collections", _SEEDS[0])])
    run = bench.folder / f"collections-{_SEEDS[0]}"
    rows = PROBLEMS["collections"].log("noisy", 100)
    log = _written(bench.folder / "cost.csv", rows)
    began = time.monotonic()
    call([BIN / "hvd-rl", "evaluate", run, "--dataset", log, "cluster.threads=null"])
    yield Finding(
        f"a verdict on {len(rows['reward']):,} rows takes {time.monotonic() - began:.1f} s on {machine()}"
    )
    megabytes = []
    for count in (50_000, 500_000):
        table = _written(
            bench.folder / f"rows-{count}.csv", {name: np.resize(rows[name], count) for name in rows}
        )
        megabytes.append(
            _peak_megabytes([BIN / "hvd-rl", "predict", run, table, table.with_suffix(".out.csv")])
        )
    few, many = megabytes
    text = f"predict needs {few:.0f} MB for 50,000 rows and {many:.0f} MB for 500,000: {many / few:.2f} times"
    yield Finding(text, many <= 1.3 * few)


def _peak_megabytes(command: list[Any]) -> float:
    """A small process starts the command, since a child's peak begins at its parent's size."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", measure, *command])) / 1024


PARTS = {part.__name__: part for part in (null, gains, pairs, expert, cost)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--runs", type=Path, default=Path("runs/verdicts"))
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--null-logs", type=int, default=100)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    arguments.runs.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.runs.absolute(), arguments.jobs, arguments.null_logs)
    all_are_met = True
    for name in arguments.parts or PARTS:
        # The jobs have a core each. `cost` runs alone, as a user's command does.
        os.environ["OPENBLAS_NUM_THREADS"] = str(len(os.sched_getaffinity(0)) if name == "cost" else 1)
        for finding in PARTS[name](bench):
            print(f"{name}: {finding.text}{'' if finding.is_met else ' MISSED'}", flush=True)
            all_are_met &= bool(finding.is_met)
    sys.exit(not all_are_met)


if __name__ == "__main__":
    main()
