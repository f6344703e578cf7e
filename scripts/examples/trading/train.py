"""Trains a trader on the earlier part of a price series, and reports the later part beside two baselines.

horovodrun -np 2 python scripts/examples/trading/train.py --python SIMULATOR/bin/python --prices prices.csv
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from prices import Prices, load_prices
from series import SHAPES, generate, split

import hvd_rl
from hvd_rl.atomic import staged
from hvd_rl.cli.train import STOPPED_STATUS
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.config.settings import Config

CONFIG = Path(__file__).with_name("trading.yaml")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, help="the interpreter that has requirements.txt installed")
    parser.add_argument(
        "--prices", default="sine", help="a CSV file, or a series to generate: sine, random_walk"
    )
    parser.add_argument("--column", help="the file's column of prices, if it is not the close")
    parser.add_argument("--run", type=Path, default=Path("runs/trading"), help="the run folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to trading.yaml")
    return parser.parse_intermixed_args()


def read_series(arguments: argparse.Namespace, config: Config) -> tuple[Prices, dict[str, range]]:
    if arguments.prices in SHAPES:
        closes = generate(arguments.prices)
        prices = Prices([f"bar {bar}" for bar in range(len(closes))], closes, [])
    else:
        prices = load_prices(Path(arguments.prices).expanduser(), arguments.column, config.dataset)
    kwargs: dict[str, Any] = config.env.kwargs
    try:
        return prices, split(len(prices.closes), kwargs.get("window", 0), kwargs.get("held_out_fraction", 0))
    except ValueError as error:
        raise hvd_rl.InputError(f"{arguments.prices}: cannot be split: {error}.") from None


def store(closes: np.ndarray, run: Path) -> Path:
    """For the actors, whose virtualenv has no table reader. Other prices get another name, and so cannot resume."""
    file = run.resolve() / f"closes-{hashlib.sha256(closes.tobytes()).hexdigest()[:12]}.npy"
    with staged(file) as draft, draft.open("wb") as stream:
        np.save(stream, closes)
    return file


def report(prices: Prices, held_out: range, run: Path) -> None:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    if not (played := [line for line in lines if "eval/info/net_return" in line]):
        return  # evaluation was turned off
    agent, passive, trades = (
        played[-1][f"eval/info/{name}"] for name in ("net_return", "buy_and_hold_return", "trades")
    )
    print(
        f"held out: {len(held_out):,} bars, {prices.times[held_out[0]]} to {prices.times[held_out[-1]]}, after fees\n"
        f"  agent         {agent:+10.2%}  {trades:,.0f} trade{'s' * (trades != 1)}\n"
        f"  buy and hold  {passive:+10.2%}\n"
        f"  cash          {0:+10.2%}\n"
        "This is one simulated period, without slippage. It is no evidence of future profit."
    )


def main(speaks: bool) -> int:
    arguments = parse_arguments()
    run = arguments.run.expanduser()
    overrides = [f"actors.python={json.dumps(arguments.python)}", *arguments.overrides]
    config = hvd_rl.load_config(CONFIG, overrides)
    if "prices" in config.env.kwargs:
        raise hvd_rl.InputError("env.kwargs.prices: name the prices with --prices.")
    prices, periods = read_series(arguments, config)
    for note in prices.notes if speaks else []:
        print(f"warning: {note}", file=sys.stderr)
    source = arguments.prices if arguments.prices in SHAPES else str(store(prices.closes, run))
    config = hvd_rl.load_config(CONFIG, [*overrides, f"env.kwargs.prices={json.dumps(source)}"])
    summary = hvd_rl.train(config, run)
    if summary["status"] == "stopped":
        return STOPPED_STATUS
    if summary["rank"] == 0:  # the first learner, which has the metrics
        report(prices, periods["held_out"], run)
    return 0


if __name__ == "__main__":
    launcher = detect_launcher()
    with hvd_rl.exit_on_error():
        sys.exit(main(speaks=launcher is None or launcher.rank == 0))
