"""A verdict, or a ranking of several, as the terminal shows it."""

from hvd_rl.console import number_text
from hvd_rl.datasets.command_line import printable
from hvd_rl.ope.estimates_file import ESTIMATORS
from hvd_rl.ope.verdict import EstimatorResult, Lift, Result


def verdict_text(result: Result) -> str:
    rows = [
        ["", "return", "lift", "95% interval"],
        ["the logging policy", _number(result["logged_return"]), "", ""],
        ["this policy", *_estimate_cells(result)],
    ]
    if len(result["estimates"]) > 1:
        for name, estimate in result["estimates"].items():
            rows.append([f"  {ESTIMATORS[name]}", *_estimate_cells(estimate)])
    if "held_out" in result:
        held_out = result["held_out"]
        rows.append([f"  on {held_out['episodes']:,} held-out episodes", "", *_lift_cells(held_out)])

    estimator = f"estimator: {ESTIMATORS[result['estimator']]}"
    if result["largest_weight"] is not None:
        estimator += (
            f"; importance weights have an effective sample size of {result['effective_sample_size']:,.0f}, "
            f"and reach {number_text(result['largest_weight'], 3)}"
        )
    caveats = [f"caveat: {caveat}" for caveat in result["caveats"]]
    verdict = f"verdict: {result['verdict']}. {result['reason']}"
    return "\n".join([_heading(result), *_table(rows), estimator, *caveats, verdict])


def ranking_text(results: list[Result]) -> str:
    rows = [["run", "return", "lift", "95% interval", "verdict"]]
    notes = []
    for result in results:
        run = printable(result["run"])
        rows.append([run, *_estimate_cells(result), result["verdict"]])
        notes.append(" ".join([f"{run}:", result["reason"], *result["caveats"]]))
    rows.append(["the logging policy", _number(results[0]["logged_return"]), "", "", ""])
    return "\n".join([_heading(results[0]), *_table(rows), *notes])


def _heading(result: Result) -> str:
    return f"discounted return (gamma {result['gamma']:g}) from the starts of {result['episodes']:,} episodes"


def _number(value: float, sign: str = "") -> str:
    """Returns four significant digits, or a large number in full. With `sign` "+", a positive one has a plus."""
    text = number_text(value, 4)
    return text if text.startswith("-") else sign + text


def _estimate_cells(estimate: Result | EstimatorResult) -> list[str]:
    return [_number(estimate["estimated_return"]), *_lift_cells(estimate)]


def _lift_cells(lift: Lift) -> list[str]:
    ends = [_number(end, "+") for end in (lift["lift_low"], lift["lift_high"]) if end is not None]
    return [_number(lift["lift"], "+"), " to ".join(ends)]


def _table(rows: list[list[str]]) -> list[str]:
    """Returns indented lines, with the first column aligned left and the others right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join(["", name.ljust(name_width), *aligned]).rstrip())
    return lines
