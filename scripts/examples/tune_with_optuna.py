"""Tunes DQN on CartPole with Optuna, which ends poor trials early. It needs `pip install optuna`.

python scripts/examples/tune_with_optuna.py runs/tuning 20 [KEY=VALUE ...]

The study is kept in the folder, so a second command adds trials to it.
"""

import statistics
import sys
from pathlib import Path

import optuna

import hvd_rl


class Pruning:
    """Reports each evaluation to the trial, and stops the job when Optuna gives up on it."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial
        self.returns: list[float] = []

    def on_evaluation(self, metrics: dict[str, float]) -> bool:
        self.returns.append(metrics["eval/return"])
        self.trial.report(metrics["eval/return"], int(metrics["env_steps"]))
        return self.trial.should_prune()


def objective(trial: optuna.Trial, folder: Path, overrides: list[str]) -> float:
    settings = {
        "extends": "cartpole",
        "optimizer.learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        "agent.n_step": trial.suggest_int("n_step", 1, 8),
        "train.env_steps": 30_000,
        "evaluation.every_env_steps": 5000,
    }
    pruning, run = Pruning(trial), folder / f"trial-{trial.number}"
    summary = hvd_rl.train(hvd_rl.load_config(settings, overrides), run, callbacks=[pruning])
    if summary["status"] == "stopped":
        if not summary["stop_reason"].startswith("the callback"):
            trial.study.stop()  # a STOP file means the whole study
        raise optuna.TrialPruned
    # Many settings reach the highest return in the end. The mean prefers those that get there early.
    return statistics.mean(pruning.returns)


def main(folder: Path, trials: int, overrides: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="cartpole",
        storage=f"sqlite:///{folder}/study.db",
        load_if_exists=True,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(lambda trial: objective(trial, folder, overrides), trials, catch=hvd_rl.JobError)
    print(f"best: trial {study.best_trial.number}, {study.best_params}, mean return {study.best_value:.1f}")


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[2].isdecimal():
        sys.exit(__doc__)
    with hvd_rl.exit_on_error():
        main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
