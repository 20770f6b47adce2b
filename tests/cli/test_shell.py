"""Help, completion, and the kubectl plugin."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from phasewise_cli.main import main
from tests.support.cli import invoke
from tests.support.files import program

ENV = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "KUBECONFIG": os.devnull,
}


def run(*command):
    return subprocess.run(command, env=ENV, capture_output=True, text=True)


@pytest.mark.parametrize("name", main.commands)
def test_each_commands_help_has_an_example_with_flags_that_exist(name):
    command = main.commands[name]
    examples = re.findall(rf"phasewise {name} ([^)\n]*)", command.epilog)
    assert examples
    assert "Example" in invoke(name, "--help").output
    for example in examples:
        command.make_parser(click.Context(command)).parse_args(shlex.split(example))


def test_bash_completes_flags():
    script = "source <(phasewise completion bash); COMP_WORDS=(phasewise status --wa); COMP_CWORD=2"
    assert (
        run("bash", "-c", f'{script}; _phasewise_completion phasewise; echo "${{COMPREPLY[@]}}"').stdout
        == "--watch\n"
    )


def test_kubectl_finds_the_plugin_and_its_completion():
    kubectl = program("kubectl")
    assert "Usage: kubectl phasewise status" in run(kubectl, "phasewise", "status", "--help").stdout
    assert run(kubectl, "__complete", "phasewise", "expl").stdout.startswith("explain\t")
    assert run(kubectl, "__complete", "phasewise", "status", "").stdout == ":4\n"
    assert "cannot use your kubeconfig" in run(kubectl, "phasewise", "-n", "team", "status").stderr


def test_a_cluster_flag_before_a_command_that_has_none_is_refused():
    assert "--namespace has no effect before router" in invoke("-n", "team", "router").output
