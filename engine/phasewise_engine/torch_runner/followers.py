"""The processes of a worker's further ranks, as the first rank sees them."""

import logging
import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from phasewise_engine.torch_runner.rank import Job
from phasewise_wire.roles import StartupError

log = logging.getLogger(__name__)


class Followers:
    """A worker lives and dies whole: a follower ends when we do, and we end when one does."""

    def __init__(self, job: Job) -> None:
        self._closing = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        for index in range(1, job.options.gpus):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.follower", str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    start_new_session=True,  # Ctrl-C is for us, and we drain first
                )
            self._processes.append(process)
            self._pipes.append(ours)
            ours.send((job, index))
            threading.Thread(target=self._watch, args=(index, process), daemon=True).start()

    def begin(self, method: str, *arguments: object) -> None:
        for pipe in self._pipes:
            pipe.send((method, arguments))

    def results(self) -> list[Any]:
        results = [pipe.recv() for pipe in self._pipes]
        for index, result in enumerate(results, 1):
            if isinstance(result, StartupError):
                raise StartupError(f"rank {index}: {result}")
        return results

    def close(self) -> None:
        self._closing = True
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            assert process.stdin
            process.stdin.close()
            pipe.close()

    def _watch(self, index: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._closing:
            log.error(
                "rank %d has ended with status %d, and the worker cannot go on without it", index, status
            )
            os._exit(1)  # the model's thread may be waiting for it in NCCL, for good
