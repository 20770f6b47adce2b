"""`phasewise completion`."""

import click
from click.shell_completion import get_completion_class


@click.command(
    short_help="Print the completion script for a shell.",
    epilog="Example: source <(phasewise completion bash)",
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and the names of services.

    kubectl's own completion covers `kubectl phasewise` with no script.
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "phasewise", "_PHASEWISE_COMPLETE").source())
