"""`hvd-rl inspect` shows what a dataset holds, and how it was understood."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hvd_rl.cli.options import Json

if TYPE_CHECKING:
    from hvd_rl.datasets.schema.evidence import Finding, SchemaReport

# A line of the output: its label, which is empty where it continues the line above, and its text.
Line = tuple[str, str]

_MOST_LINES = 50  # under one label


def command(
    dataset: Annotated[
        list[str],
        typer.Argument(
            metavar="DATASET... [KEY=VALUE...]",
            help="Files, folders or globs, and reading options such as columns.reward=profit.",
        ),
    ],
    as_json: Json = False,
) -> None:
    """Read and check a dataset, and show its episodes, returns, actions, dropped rows and columns' roles."""
    from hvd_rl.datasets.command_line import open_named, print_warnings, printable, split_words, with_progress
    from hvd_rl.datasets.summary import summarize

    opened = open_named(*split_words(dataset))
    summary = summarize(opened, with_progress(opened))
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        lines = list(_summary_lines(summary))
        for schema in opened.schemas:
            lines += _schema_lines(schema)
        for label, text in lines:
            print(printable(f"{label:<14}{text}"))
    print_warnings(opened)


def _summary_lines(summary: dict[str, Any]) -> Iterator[Line]:
    ends = "{terminated:,} terminated, {truncated:,} truncated, {unfinished:,} unfinished or cut short"
    yield "format", summary["format"]
    yield "episodes", f"{summary['episodes']:,} ({ends.format_map(summary)})"
    yield "transitions", f"{summary['transitions']:,}"
    yield "length", _figures(summary["episode_length"])
    yield "return", _figures(summary["return"])
    yield "reward", _figures(summary["reward"])

    fields = [f"{name} {field['dtype']}{field['shape']}" for name, field in summary["observation"].items()]
    yield from _block("observation", fields)
    if summary["frame_stack"]:
        yield "frame stack", str(summary["frame_stack"])
    yield from _block(
        "features", [_feature_text(feature, summary["missing"]) for feature in summary["features"]]
    )

    if summary["action_elements"]:
        yield from _block("actions", [_element_text(*item) for item in summary["action_elements"].items()])
    elif summary["continuous_actions"]:
        yield from _continuous_action_lines(summary["continuous_actions"])
    else:
        yield from _discrete_action_lines(summary)
    if summary["masked"]:
        yield "allowed", "each step says which actions are"
    if summary["propensities"]:
        yield "propensities", "logged for every step"
    dropped = [f"{rows:,}: {reason}" for reason, rows in summary["dropped"].items()]
    yield from _block("rows dropped", dropped or ["0"])


def _feature_text(feature: dict[str, Any], missing: dict[str, int]) -> str:
    text = feature["name"]
    if feature["categories"]:
        text += f" ({', '.join(feature['categories'])})"
    if rows := missing.get(feature["name"]):
        text += f", missing in {rows:,} rows"
    return text


def _element_text(name: str, figures: dict[str, Any]) -> str:
    if "counts" not in figures:
        return f"{name}: {_figures(figures)}"
    return f"{name}: " + ", ".join(f"{choice} ({count:,})" for choice, count in figures["counts"].items())


def _continuous_action_lines(box: dict[str, Any]) -> Iterator[Line]:
    scale = ", normalized to [-1, 1]" if box["normalized"] else ""
    yield "actions", f"continuous, of shape {box['shape']}{scale}"
    texts = []
    for index, element in enumerate(box["elements"]):
        bounds = {side: box[side][index] for side in ("low", "high") if box[side][index] is not None}
        stated = f" (stated: {_figures(bounds)})" if bounds else ""
        texts.append(f"{index}: {_figures(element)}{stated}")
    yield from _block("", texts)


def _discrete_action_lines(summary: dict[str, Any]) -> Iterator[Line]:
    counts = summary["action_counts"]
    remark = "" if summary["action_count"] else " seen; the dataset states no count"
    yield "actions", f"{len(counts)}{remark}"
    width = max(map(len, counts))
    texts = [
        f"{name:<{width}} {count:>11,} {count / summary['transitions']:>7.1%}"
        for name, count in counts.items()
    ]
    yield from _block("", texts)


def _schema_lines(schema: "SchemaReport") -> Iterator[Line]:
    """Yields each column's role, and how the rows became episodes, each with its evidence."""
    # The columns with other roles go first, so that a wide table's features do not crowd them out.
    columns = sorted(schema.columns, key=lambda column: column.role.endswith("feature"))
    name_width = max(len(column.name) for column in columns[:_MOST_LINES])
    role_width = max(len(column.role) for column in columns[:_MOST_LINES])
    texts = [
        f"{column.name:<{name_width}}  {_words(column.role):<{role_width}}  {column.evidence}"
        for column in columns
    ]
    yield from _block("columns", texts)

    findings: dict[str, Finding[Any] | None] = {
        "grouped by": schema.episodes,
        "ordered by": schema.order,
        "rows hold": schema.layout,
        "ends": schema.ends,
        "files": schema.files,
    }
    for label, finding in findings.items():
        if finding:
            names = ", ".join(f"`{name}`" for name in finding.columns)
            yield label, f"{_words(finding.answer)} {names}".strip() + f" ({finding.evidence})"


def _words(identifier: str) -> str:
    return identifier.replace("_", " ")


def _figures(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:,.6g}" for name, value in values.items())


def _block(label: str, texts: list[str]) -> Iterator[Line]:
    for position, text in enumerate(texts[:_MOST_LINES]):
        yield "" if position else label, text
    if len(texts) > _MOST_LINES:
        yield "", f"and {len(texts) - _MOST_LINES:,} more; --json lists all"
