"""A verdict, or a ranking of several, as the terminal shows it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hvd_rl.console import number_text
from hvd_rl.datasets.command_line import printable
from hvd_rl.ope.estimates_file import ESTIMATORS

if TYPE_CHECKING:
    from hvd_rl.ope.log_evaluation import Result
    from hvd_rl.ope.verdict import Lift

_LOGGER = "the logging policy"


def verdict_text(result: Result) -> str:
    lines = [_heading(result)]
    if result["logged_return"] is not None:
        lines += _table(_rows_of_verdict(result))
    if result["lift"] is not None:
        estimator = f"estimator: {ESTIMATORS[result['estimator']]}"
        if "doubly_robust" in result["estimates"] and result["largest_weight"] is not None:
            estimator += (
                f"; importance weights have an effective sample size of {result['effective_sample_size']:,.0f}, "
                f"and reach {number_text(result['largest_weight'], 3)}"
            )
        elif result["largest_weight"] is not None:
            estimator += (
                "; importance weights are left out: they rest on few episodes, or their mean is far from 1"
            )
        lines.append(estimator)
    lines += [printable(f"caveat: {caveat}") for caveat in result["caveats"]]
    return "\n".join([*lines, printable(f"verdict: {result['verdict']}. {result['reason']}")])


def _rows_of_verdict(result: Result) -> list[list[str]]:
    rows = [["", "return", "lift", "95% interval"], [_LOGGER, signed(result["logged_return"], ""), "", ""]]
    if result["baseline"]:
        rows.append([f"the baseline, {result['baseline']}", signed(result["baseline_return"], ""), "", ""])
    if result["lift"] is not None:
        name = "this policy, over the baseline" if result["baseline"] else "this policy"
        rows.append([name, signed(result["estimated_return"], ""), *lift_cells(result)])
    if len(result["estimates"]) > 1:
        for name, estimate in result["estimates"].items():
            rows.append(
                [f"  {ESTIMATORS[name]}", signed(estimate["estimated_return"], ""), *lift_cells(estimate)]
            )
    for period in result["periods"]:
        rows.append([f"  {period['period']}, {period['episodes']:,} episodes", "", *lift_cells(period)])
    constant = result["best_constant"]
    if constant and constant["estimated_return"] is None:
        rows.append(["the best constant", "", "", "none was tried enough"])
    elif constant:
        rows.append(
            [f"the best constant, {constant['action']}", signed(constant["estimated_return"], ""), "", ""]
        )
        if constant["lift"] is not None and result["lift"] is not None:
            rows.append(["  this policy over it", "", *lift_cells(constant)])
    return rows


def ranking_text(results: list[Result]) -> str:
    first = results[0]
    rows = [["run", "return", "lift", "95% interval", "verdict"]]
    notes = []
    for result in results:
        rows.append(
            [result["run"], signed(result["estimated_return"], ""), *lift_cells(result), result["verdict"]]
        )
        notes.append(printable(" ".join([f"{result['run']}:", result["reason"], *result["caveats"]])))
    others = {_LOGGER: first["logged_return"], f"the baseline, {first['baseline']}": first["baseline_return"]}
    if constant := first["best_constant"]:
        others[f"the best constant, {constant['action']}"] = constant["estimated_return"]
    rows += [[name, signed(value, ""), "", "", ""] for name, value in others.items() if value is not None]
    return "\n".join([_heading(first), *_table(rows), *notes])


def _heading(result: Result) -> str:
    text = f"discounted return (gamma {result['gamma']:g}) on {result['episodes']:,} episodes"
    if start := result["logger_changed"] or result["since"]:
        text += f" from {start} on"
    if result["seen_episodes"]:
        text += f"; {result['seen_episodes']:,} that were trained on or picked by are left out"
    return text


def signed(value: float | None, sign: str = "+") -> str:
    """Returns four significant digits, or a large number in full. A positive one follows the `sign`."""
    if value is None:
        return ""
    text = number_text(value, 4)
    return text if text.startswith("-") else sign + text


def lift_cells(lift: Lift) -> list[str]:
    ends = [signed(end) for end in (lift["lift_low"], lift["lift_high"]) if end is not None]
    return [signed(lift["lift"]), " to ".join(ends)]


def _table(rows: list[list[str]]) -> list[str]:
    """Returns indented lines, with the first column aligned left and the others right."""
    rows = [[printable(name), *cells] for name, *cells in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join(["", name.ljust(name_width), *aligned]).rstrip())
    return lines
