"""The two programs that kubectl looks for on PATH: `kubectl phasewise`, and its completion."""

import sys

import click
from click.shell_completion import ShellComplete

from phasewise_cli.main import main

_NAME = "kubectl phasewise"
_WITH_FILES, _WITHOUT_FILES = 0, 4  # the directives of Cobra, which kubectl is built on


def run() -> None:
    main(prog_name=_NAME)


def complete() -> None:
    """kubectl passes the words so far. The last is the one to complete, and may be empty."""
    *words, start = sys.argv[1:] or [""]
    items = ShellComplete(main, {}, _NAME, "").get_completions(words, start)
    for item in items:
        if item.type == "plain":
            click.echo(f"{item.value}\t{item.help}" if item.help else item.value)
    click.echo(f":{_WITH_FILES if any(item.type != 'plain' for item in items) else _WITHOUT_FILES}")
