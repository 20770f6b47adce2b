"""Text for a terminal."""

import re
import textwrap
from collections.abc import Sequence

WIDTH = 100
_NO_BREAK = "\N{NO-BREAK SPACE}"


def table(rows: Sequence[Sequence[str]], numbers: Sequence[int] = ()) -> list[str]:
    """The columns in `numbers` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join(
            cell.rjust(width) if index in numbers else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def wrapped(text: str, first: str = "") -> list[str]:
    """`first` begins the first line, and the others are indented as far."""
    wrapper = textwrap.TextWrapper(
        WIDTH, first, " " * len(first), break_long_words=False, break_on_hyphens=False
    )
    joined = re.sub(r"(?<=\d) (?=(ms|s|min|h)\b)", _NO_BREAK, text)
    return [line.replace(_NO_BREAK, " ") for line in wrapper.wrap(joined)]


def printable(lines: Sequence[str]) -> str:
    """A server's or a pod's words must not steer the terminal."""
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def percent(share: float) -> str:
    """Rounded down, so that a share below its target never reads as the target."""
    return f"{int(round(share * 10_000, 6)) / 100:g}%"
