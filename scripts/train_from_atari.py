"""Trains CQL on an Atari log, such as a game of the DQN Replay dataset, and evaluates it in the game.

horovodrun -np 4 python scripts/train_from_atari.py Pong LOG runs/pong-cql dataset.fraction=0.1
"""

import sys

import hvd_rl

if len(sys.argv) < 4:
    sys.exit(__doc__)
game, log, run, *overrides = sys.argv[1:]
with hvd_rl.exit_on_error():
    config = hvd_rl.load_config(
        "offline-atari-cql", [f"env.id=ALE/{game}-v5", f"dataset.path={log}", *overrides]
    )
    summary = hvd_rl.train(config, run)
if summary["rank"] == 0:
    print(
        f"{summary['status']} after {summary['updates']:,} updates, with a return of {summary['eval_return']}"
    )
