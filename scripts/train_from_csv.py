"""Learns a policy from a log in a table, with no simulator.

horovodrun -np 2 python scripts/train_from_csv.py log.csv runs/from-csv [key=value ...]
"""

import sys

import hvd_rl

if len(sys.argv) < 3:
    sys.exit(__doc__)
log, run, *overrides = sys.argv[1:]
with hvd_rl.exit_on_error():
    summary = hvd_rl.train(hvd_rl.load_config("offline", [f"dataset.path={log}", *overrides]), run)
if summary["rank"] == 0:
    print(
        f"{summary['status']} after {summary['updates']:,} updates. Next: hvd-rl predict {run} NEW.csv OUT.csv"
    )
