"""The report as one HTML file, with no script and nothing to fetch."""

import json
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from phasewise_cli.bench import report
from phasewise_cli.bench.summary import Summary
from phasewise_cli.errors import InputError
from phasewise_cli.figures import as_svg
from phasewise_operator.wording import duration


def write_page(summary: Summary, chart: Figure, path: Path) -> None:
    source = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    svg = as_svg(chart)
    page = template.render(
        summary=summary,
        report=report,
        duration=duration,
        chart=svg[svg.index("<svg") :],
        data=json.dumps(summary, indent=2),
    )
    try:
        path.write_text(page, "utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
