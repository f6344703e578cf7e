"""Loads a business log of two million rows and trains on it for 100 updates: the time, and the peak memory.

python benchmarks/large_table.py [--format parquet] [--ranks 2]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from harness import train_command

ROLES = {"episode": "customer_id", "action": "offer", "reward": "profit", "terminated": "churned"}
MONTHS = 36
CHECKOUT = Path(__file__).resolve().parents[1]


def write_log(file: Path, rows: int) -> None:
    """Writes subscriptions of about eight months, as a warehouse exports them: by month, then by customer."""
    generator = np.random.default_rng(0)
    lengths = np.minimum(generator.geometric(1 / 8, rows // 6), MONTHS)
    customer = np.repeat(np.arange(len(lengths)), lengths)[:rows]
    age = np.arange(rows) - (lengths.cumsum() - lengths)[customer]
    month = generator.integers(MONTHS + 1 - lengths)[customer] + age
    plan = customer % 3
    health = generator.integers(8, size=rows)
    columns = {
        "customer_id": pa.array([f"C0-{number:06d}" for number in range(len(lengths))]).take(customer),
        "date": (np.datetime64("2022-01") + month).astype("datetime64[D]"),
        "plan": pa.array(["basic", "plus", "enterprise"]).take(plan),
        "region": pa.array(["north", "south", "east", "west"]).take(customer % 4),
        "company_revenue": generator.lognormal(13, 2, len(lengths)).round()[customer],
        "monthly_fee": np.array([300, 900, 2500])[plan],
        "usage_mb": (generator.lognormal(5, 0.3, rows) * 1.8**health).round(1),
        "login_rate": (0.01 + 0.012 * health).round(3),
        "cooldown": generator.integers(3, size=rows),
        "tickets": generator.integers(3, size=rows),
        "nps": generator.integers(11, size=rows),
        "offer": pa.array(["call", "discount", "email", "none"]).take(generator.integers(4, size=rows)),
        "propensity": generator.choice([0.075, 0.1, 0.775, 0.8], rows),
        "profit": generator.normal(700, 300, rows).round(2),
        "churned": age == lengths[customer] - 1,
    }
    table = pa.table(columns).take(np.argsort(month, kind="stable"))
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(table, file)
    else:
        pyarrow.csv.write_csv(
            table, file, pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
        )


def measure(log: Path, ranks: int) -> None:
    """Trains on the log in one job, and prints its time and its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"dataset.path={log}", "train.updates=100"]
        overrides += [f"dataset.columns.{role}={column}" for role, column in ROLES.items()]
        environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "XDG_CACHE_HOME": folder}
        run = Path(folder, "run")
        began = time.monotonic()
        command = train_command("offline", overrides, run, ranks)
        with Path(folder, "output").open("w+") as output:
            job = subprocess.Popen(command, cwd=CHECKOUT, env=environment, stdout=output, stderr=output)
            _, status, usage = os.wait4(job.pid, 0)
        seconds = time.monotonic() - began
        if status:
            sys.exit(Path(folder, "output").read_text())
        loading = json.loads((run / "summary.json").read_text())["loading_seconds"]
    print(
        f"{seconds:.1f} s, of which {loading:.1f} s loading; {usage.ru_utime + usage.ru_stime:.1f} s of "
        f"CPU; peak memory of a rank {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rows", type=int, default=2_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, f"log.{arguments.format}")
        # In another process, since a child's peak memory counts its parent's at the time of the fork.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_log, log, arguments.rows).result()
        print(f"{arguments.rows:,} rows, {log.stat().st_size / 1e6:,.0f} MB of {arguments.format}")
        measure(log, arguments.ranks)


if __name__ == "__main__":
    main()
