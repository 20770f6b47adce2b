"""Reads a trace of requests from CSV: a time, prompt tokens and output tokens on each row."""

import csv
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from phasewise_cli.errors import InputError
from phasewise_cli.text_file import read_text

_COLUMNS = {
    "time": {"time", "timestamp", "seconds", "arrival"},
    "input": {"input", "inputtokens", "inputlength", "prompttokens", "contexttokens"},
    "output": {"output", "outputtokens", "outputlength", "completiontokens", "generatedtokens"},
}
_HEADER_WITHIN_LINES = 20


class Arrival(NamedTuple):
    at: float  # seconds from the first request
    input_tokens: int
    output_tokens: int


def read_trace(path: Path) -> list[Arrival]:
    """The requests, in order of time."""
    rows = sorted(_rows(path, read_text(path).split("\n")), key=lambda row: row.at)
    if not rows:
        raise InputError(f"{path} has no requests below its header")
    return [row._replace(at=row.at - rows[0].at) for row in rows]


def _rows(path: Path, lines: list[str]) -> Iterator[Arrival]:
    header_line, delimiter, header = _find_header(path, lines)
    columns = _columns(header) or []
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    dated = None
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or re.match(r"#(\s|$)", cells[0]) or _columns(cells):
                continue
            if len(cells) <= max(columns) or any(cells[len(header) :]):
                raise ValueError(f"has {len(cells)} values, but the header has {len(header)}")
            time, tokens_in, tokens_out = (cells[column] for column in columns)
            at, is_date = _time(time)
            if dated not in (None, is_date):
                raise ValueError(f"the time {time!r} is not of the same kind as those above it")
            dated = is_date
            yield Arrival(at, _count(tokens_in), _count(tokens_out))
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}, line {header_line + reader.line_num}: {error}") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if _columns(cells):
                return number, delimiter, cells
    raise InputError(f"{path} needs a header: time,input,output or TIMESTAMP,ContextTokens,GeneratedTokens")


def _columns(cells: list[str]) -> list[int] | None:
    names = [re.sub(r"[\s_-]", "", cell).lower() for cell in cells]
    found = [[index for index, name in enumerate(names) if name in known] for known in _COLUMNS.values()]
    return [indexes[0] for indexes in found] if all(len(indexes) == 1 for indexes in found) else None


def _time(text: str) -> tuple[float, bool]:
    """Seconds, and whether they were given as a date."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the time {text!r} is ambiguous: use a decimal point, and no thousands separator")
    if re.fullmatch(r"\d+([.,]\d*)?([eE][-+]?\d\d?)?", text):
        seconds = float(text.replace(",", "."))
        if seconds > 1e11:
            raise ValueError(f"the time {text!r} is too large to be in seconds")
        return seconds, False
    try:
        moment = datetime.fromisoformat(re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", text))
    except ValueError:
        raise ValueError(
            f"the time {text!r} must be seconds, or a date such as 2024-05-10 18:15:46.680"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), True


def _count(text: str) -> int:
    if re.fullmatch(r"[1-9](\.\d+)?[eE]\+?0?[0-7]", text) and float(text).is_integer():
        return int(float(text))
    match = re.fullmatch(r"(\d{1,8}|\d{1,3}(?:[,'\s]\d{3}){1,2})(?:[.,]00?)?", text)
    if not match or not (count := int(re.sub(r"\D", "", match[1]))):
        raise ValueError(f"the token count {text!r} must be a whole number above zero, such as 1234")
    return count
