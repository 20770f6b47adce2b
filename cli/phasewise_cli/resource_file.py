"""Reads an InferenceService from a YAML or JSON file."""

import textwrap
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from phasewise_cli.errors import InputError
from phasewise_cli.text_file import read_text
from phasewise_operator.schema import describe_errors
from phasewise_operator.spec import KIND, InferenceService


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would silently keep the last of two equal keys."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


# As for kubectl, a date is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_service(path: Path) -> InferenceService:
    """The file may hold other objects too, such as a Secret or a claim."""
    text = read_text(path)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids
    try:
        documents = list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    found = [each for each in documents if isinstance(each, dict) and each.get("kind") == KIND]
    if len(found) != 1:
        raise InputError(f"{path} must hold one object with `kind: {KIND}`, but holds {len(found)}")
    try:
        return InferenceService.model_validate(_without_nulls(found[0]))
    except ValidationError as invalid:
        raise InputError(f"{path} is not valid:\n{textwrap.indent(describe_errors(invalid), '  ')}") from None


def _without_nulls(value: Any) -> Any:
    """The API server treats a null field as unset."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}
