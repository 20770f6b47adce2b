"""The flags that choose a service, as kubectl's do."""

import re
from pathlib import Path

import click

from phasewise_cli.commands.options import options
from phasewise_cli.errors import InputError


def _check_name(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", value):
        raise click.BadParameter("must be small letters, digits, hyphens and dots")
    return value


def _complete_name(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    from phasewise_cli.services import Target

    given = context.find_root().params | {name: value for name, value in context.params.items() if value}
    names = "state_dir", "namespace", "context", "kubeconfig"
    try:
        found = Target(**{name: given[name] for name in names if name in given}).read()
    except InputError:
        return []
    return [each.name for each in found if each.name.startswith(start)]


cluster_options = options(
    click.option("-n", "--namespace", callback=_check_name, help="The namespace.  [default: the context's]"),
    click.option("--context", help="The kubeconfig context.  [default: the current one]"),
    click.option("--kubeconfig", type=click.Path(), help="The kubeconfig file.  [default: as for kubectl]"),
)
target_options = options(
    click.argument("name", required=False, callback=_check_name, shell_complete=_complete_name),
    cluster_options,
    click.option(
        "--state-dir",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Use the `phasewise up` that has this folder, and not a cluster.",
    ),
)
