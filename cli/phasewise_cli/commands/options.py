"""Kinds of flag that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

PORT = click.IntRange(1, 65535)
COUNT = click.IntRange(min=1)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

Command = TypeVar("Command", bound=Callable[..., None])


def options(*each: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(each):
            command = option(command)
        return command

    return decorate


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


class _Bandwidth(click.ParamType[float]):
    name = "rate"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from phasewise_operator.schema import bytes_per_second

        try:
            return bytes_per_second(str(value)) or self.fail("must be above zero", param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION, BANDWIDTH = _Duration(), _Bandwidth()

resource_file = click.option(
    "-f", "--file", type=FILE, required=True, help="An InferenceService, as you would give it to kubectl."
)
queue_policy = options(
    click.option(
        "--wait-bound",
        type=DURATION,
        default="30s",
        help="How long a late request gives way to others. 0 is first come, first served.",
    ),
    click.option(
        "--lend/--no-lend",
        default=True,
        help="Let decode workers compute prompts in a burst, or when the transfer is slow.",
    ),
)
