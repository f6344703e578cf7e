"""A verdict, or a ranking of several, as the terminal shows it."""

from typing import Any

from hvd_rl.datasets.command_line import printable
from hvd_rl.ope.estimates_file import ESTIMATORS


def verdict_text(result: dict[str, Any]) -> str:
    rows = [
        ["", "return", "lift", "95% interval"],
        ["the logging policy", _number(result["logged_return"]), "", ""],
    ]
    rows.append(["this policy", *_cells(result)])
    for name, own in result["estimates"].items() if len(result["estimates"]) > 1 else ():
        rows.append([f"  {ESTIMATORS[name]}", *_cells(own)])
    if held_out := result.get("held_out"):
        rows.append([f"  on {held_out['episodes']:,} held-out episodes", *_cells(held_out)])
    lines = [_heading(result), *_table(rows), f"estimator: {ESTIMATORS[result['estimator']]}"]
    if (effective := result["effective_sample_size"]) is not None:
        lines[-1] += (
            f"; importance weights have an effective sample size of {effective:,.0f}, and reach "
            f"{result['largest_weight']:.3g}"
        )
    lines += [f"caveat: {caveat}" for caveat in result["caveats"]]
    return "\n".join([*lines, f"verdict: {result['verdict']}. {result['reason']}"])


def ranking_text(results: list[dict[str, Any]]) -> str:
    rows = [["run", "return", "lift", "95% interval", "verdict"]]
    rows += [[printable(result["run"]), *_cells(result), result["verdict"]] for result in results]
    rows.append(["the logging policy", _number(results[0]["logged_return"]), "", "", ""])
    notes = [" ".join([f"{printable(own['run'])}:", own["reason"], *own["caveats"]]) for own in results]
    return "\n".join([_heading(results[0]), *_table(rows), *notes])


def _heading(result: dict[str, Any]) -> str:
    return f"discounted return (gamma {result['gamma']:g}) from the starts of {result['episodes']:,} episodes"


def _number(value: float, sign: str = "") -> str:
    return format(value, f"{sign},.0f" if 1e3 <= abs(value) < 1e15 else f"{sign}.4g")


def _cells(own: dict[str, Any]) -> list[str]:
    ends = [_number(own[end], "+") for end in ("lift_low", "lift_high") if own[end] is not None]
    value = _number(own["estimated_return"]) if "estimated_return" in own else ""
    return [value, _number(own["lift"], "+"), " to ".join(ends)]


def _table(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows
    ]
