"""Kinds of flag that several commands share."""

from typing import Any

import click

PORT = click.IntRange(1, 65535)
COUNT = click.IntRange(min=1)


class _Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        """`800ms` or `5m`. A bare number is seconds."""
        try:
            if 0 <= float(value) < 1e9:
                return float(value)
        except ValueError:
            pass
        from phasewise_operator.schema import seconds

        try:
            return seconds(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = _Duration()
