"""The folder where local mode keeps its status, settings and logs."""

import fcntl
import json
import secrets
from pathlib import Path
from typing import Any

from phasewise_cli.errors import InputError

DEFAULT = ".phasewise"
STATUS, TARGETS, SETTINGS = "status.json", "targets.json", "router.json"
SERVICE, ANNOTATIONS = "service.json", "annotations.json"
CREDENTIAL = "credential"


class StateDir:
    """The folder, for the one `phasewise up` that uses it."""

    def __init__(self, path: Path) -> None:
        self.path, self.logs = path.absolute(), path.absolute() / "logs"
        self._written: dict[str, Any] = {}
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self._lock = (path / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (path / STATUS).unlink(missing_ok=True)  # an earlier run may have been killed while Ready
            (path / CREDENTIAL).unlink(missing_ok=True)
            (path / CREDENTIAL).touch(0o600, exist_ok=False)
            (path / CREDENTIAL).write_text(secrets.token_urlsafe(32))
        except BlockingIOError:
            raise InputError(f"another `phasewise up` is using {path}: choose another --state-dir") from None
        except OSError as error:
            raise InputError(f"cannot use {path} as the state folder: {error.strerror}") from None

    def write(self, name: str, content: Any) -> None:
        if self._written.get(name) != content:
            write(self.path, name, content)
            self._written[name] = content


def write(folder: Path, name: str, content: Any) -> None:
    """Text is written as it is, and the rest as JSON. A reader never sees half a file."""
    draft = folder / f".{name}"
    draft.write_text((content if isinstance(content, str) else json.dumps(content, indent=2)) + "\n")
    draft.replace(folder / name)


def read(folder: Path, name: str) -> dict[str, Any]:
    """Empty if the file is missing or broken."""
    try:
        content = json.loads((folder / name).read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def annotations(folder: Path) -> dict[str, str]:
    return {name: str(value) for name, value in read(folder, ANNOTATIONS).items()}


def is_in_use(folder: Path) -> bool:
    try:
        with (folder / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
