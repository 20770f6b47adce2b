"""The command line, in the test's own process."""

import json

from click.testing import CliRunner

from phasewise_cli.main import main


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    result = invoke(*arguments, "--json")
    assert result.stdout, result.output
    return json.loads(result.stdout)
