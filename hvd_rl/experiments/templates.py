"""Loads the templates of HTML pages, in which every value is escaped."""

import base64

import jinja2

from hvd_rl.console import clock_text, number_text


def template(package: str, name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": lambda value: "" if value is None else number_text(value, 4),
        "count": lambda count: "" if count is None else f"{count:,}",
        "clock": lambda seconds: "" if seconds is None else clock_text(seconds),
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    return environment.get_template(name)
