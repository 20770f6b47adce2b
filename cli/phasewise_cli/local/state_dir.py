"""The folder where local mode keeps its status, settings and logs."""

import fcntl
import json
from pathlib import Path
from typing import Any

from phasewise_cli.errors import InputError

STATUS, TARGETS, SETTINGS = "status.json", "targets.json", "router.json"


class StateDir:
    def __init__(self, path: Path) -> None:
        self.path, self.logs = path.absolute(), path.absolute() / "logs"
        self._written: dict[str, Any] = {}
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self._lock = (path / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (path / STATUS).unlink(missing_ok=True)  # an earlier run may have been killed while Ready
        except BlockingIOError:
            raise InputError(f"another `phasewise up` is using {path}: choose another --state-dir") from None
        except OSError as error:
            raise InputError(f"cannot use {path} as the state folder: {error.strerror}") from None

    def write(self, name: str, content: Any) -> None:
        """A reader never sees half a file."""
        if self._written.get(name) != content:
            draft = self.path / f".{name}"
            draft.write_text(json.dumps(content, indent=2) + "\n")
            draft.replace(self.path / name)
            self._written[name] = content
