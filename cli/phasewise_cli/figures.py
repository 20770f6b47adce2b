"""Saves charts."""

from io import StringIO
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from phasewise_cli.errors import InputError

_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))


def as_svg(figure: Figure) -> str:
    """Its text stays text, and the same figure gives the same bytes."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "phasewise"}):
        figure.savefig(text := StringIO(), format="svg", metadata=_NO_METADATA)
    return text.getvalue()


def save(figure: Figure, path: Path) -> None:
    try:
        if path.suffix.lower() == ".svg":
            path.write_text(as_svg(figure), "utf-8")
        else:
            figure.savefig(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
