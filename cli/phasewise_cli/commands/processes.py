"""The processes that pods and local mode start."""

import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from phasewise_cli.commands.options import COUNT, DURATION, PORT, Command, options, queue_policy
from phasewise_engine.options import EngineOptions
from phasewise_engine.simulated.profiles import PROFILES
from phasewise_wire.roles import GRPC_PORT, HTTP_PORT, METRICS_PORT, Identity, Role, StartupError

# Set by local mode, which holds our standard input open for as long as it lives.
PARENT_PIPE = "PHASEWISE_EXIT_WITH_STDIN"


def _engine_option(flag: str, kind: Any, text: str) -> Callable[[Command], Command]:
    default = getattr(EngineOptions, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, type=kind, default=default, help=text)


_host = click.option("--host", default="", help="The address to listen on.  [default: all]")
_member = options(
    click.option("--namespace", default="default", help="The namespace of the InferenceService."),
    click.option("--service", default="local", help="The name of the InferenceService."),
    click.option("--pod", envvar="PHASEWISE_POD", default=socket.gethostname, help="This process's name."),
    _host,
    click.option("--metrics-port", type=PORT, default=METRICS_PORT, help="For /metrics and the probes."),
)
_model = options(
    _engine_option("--model", str, "hf://owner/name or file:///path."),
    _engine_option("--model-revision", str, "A branch, tag or commit of an hf:// model."),
)
_worker = options(
    _model,
    _engine_option("--engine", click.Choice(["torch", "simulated"]), "What runs the model."),
    _engine_option("--device", click.Choice(["auto", "cpu", "cuda"]), "auto is CUDA where present."),
    _engine_option("--dtype", click.Choice(["auto", "bfloat16", "float16", "float32"]), "The number format."),
    _engine_option("--threads", COUNT, "CPU threads.  [default: all, up to the container's limit]"),
    _engine_option("--max-model-len", COUNT, "The most tokens in a prompt and its answer."),
    _engine_option("--kv-cache-tokens", COUNT, "The size of the KV cache."),
    _engine_option("--block-tokens", COUNT, "The size of a KV block. Both pools must use the same."),
    _engine_option("--max-batch-tokens", COUNT, "Prompt tokens in one step. Longer prompts go in chunks."),
    _engine_option("--max-batch-size", COUNT, "Requests in one step."),
    _engine_option("--hold-timeout", DURATION, "How long prefill keeps KV that decode does not pull."),
    _engine_option("--drain-timeout", DURATION, "How long requests may take to finish after SIGTERM."),
    _engine_option("--profile", click.Choice(sorted(PROFILES)), "Simulated: the hardware and model."),
    _engine_option("--startup-delay", DURATION, "Simulated: how long loading takes."),
    _engine_option("--kv-bandwidth", click.FloatRange(min=0, min_open=True), "Simulated: bytes a second."),
    click.option("--revision", default="local", help="KV moves only between workers of one revision."),
    click.option("--port", type=PORT, default=GRPC_PORT, help="For gRPC."),
    _member,
)


@click.command()
@_worker
def prefill(**flags: Any) -> None:
    """Run a prefill worker."""
    from phasewise_prefill.worker import PrefillWorker

    _run_worker(PrefillWorker, Role.PREFILL, **flags)


@click.command()
@_worker
def decode(**flags: Any) -> None:
    """Run a decode worker."""
    from phasewise_decode.worker import DecodeWorker

    _run_worker(DecodeWorker, Role.DECODE, **flags)


@click.command()
@click.option(
    "--settings",
    type=click.Path(path_type=Path),
    required=True,
    help="The model's name, targets and workers.",
)
@click.option("--max-queued-requests", type=COUNT, default=1024, help="Beyond this, requests get a 429.")
@click.option("--queue-timeout", type=DURATION, default="2m", help="The longest wait for a worker with room.")
@click.option(
    "--wake-timeout", type=DURATION, default="30m", help="The longest wait for a pool that is at zero."
)
@queue_policy
@click.option("--drain-delay", type=DURATION, default="0s", help="How long to go on accepting after SIGTERM.")
@click.option(
    "--drain-timeout", type=DURATION, default="100s", help="How long requests may then take to finish."
)
@click.option("--port", type=PORT, default=HTTP_PORT, help="For the OpenAI API.")
@_member
def router(
    namespace: str,
    service: str,
    pod: str,
    settings: Path,
    max_queued_requests: int,
    queue_timeout: float,
    wake_timeout: float,
    wait_bound: float,
    lend: bool,
    **flags: Any,
) -> None:
    """Run a router."""
    from phasewise_router.dispatch import QueuePolicy
    from phasewise_router.pools import QueueLimits
    from phasewise_router.serve import run_router

    limits = QueueLimits(max_queued_requests, queue_timeout, wake_timeout, QueuePolicy(wait_bound, lend))
    _run(run_router(Identity(namespace, service, Role.ROUTER, pod), settings, limits, **flags))


@click.command()
@click.option("--prometheus-url", required=True, help="The Prometheus that scrapes the pods.")
@click.option("--prometheus-matcher", multiple=True, metavar="LABEL=VALUE", help="Added to every query.")
@click.option("--image", required=True, help="For routers, simulated workers and model downloads.")
@click.option("--cpu-image", required=True, help="For torch workers with no GPU.")
@click.option("--cuda-image", required=True, help="For torch workers with a GPU.")
@click.option(
    "--image-pull-policy", type=click.Choice(["Always", "IfNotPresent", "Never"]), default="IfNotPresent"
)
@click.option("--image-pull-secret", multiple=True, help="A Secret in each service's namespace.")
@_host
@click.option("--probe-port", type=PORT, default=METRICS_PORT, help="For /healthz, /readyz and /metrics.")
def operator(
    prometheus_url: str,
    prometheus_matcher: tuple[str, ...],
    image: str,
    cpu_image: str,
    cuda_image: str,
    image_pull_policy: str,
    image_pull_secret: tuple[str, ...],
    host: str,
    probe_port: int,
) -> None:
    """Run the operator, in a pod."""
    from phasewise_operator.cluster.serve import run_operator
    from phasewise_operator.manifests.pods import Images
    from phasewise_operator.signals.prometheus import PrometheusSource

    if any("=" not in matcher for matcher in prometheus_matcher):
        raise click.BadParameter("must be LABEL=VALUE", param_hint="--prometheus-matcher")
    source = PrometheusSource(prometheus_url, dict(matcher.split("=", 1) for matcher in prometheus_matcher))
    images = Images(image, cpu_image, cuda_image, image_pull_policy, image_pull_secret)
    _run(run_operator(source, images, host, probe_port))


@click.command(short_help="Print the commit of an hf:// model.")
@_model
@click.option("--download", is_flag=True, help="Also put the weights in the Hugging Face cache.")
def fetch(model: str, model_revision: str, download: bool) -> None:
    """Print the commit of an hf:// model, as the operator's download Job does."""
    from phasewise_engine.sources import resolve_commit, runnable_model

    if not model.startswith("hf://"):
        raise click.BadParameter("must be hf://owner/name", param_hint="--model")
    with _errors_to_status():
        commit = resolve_commit(model, model_revision)
        if download:
            runnable_model(model, commit)
    _tell_kubernetes(commit)
    click.echo(commit)


def _run_worker(
    worker: Any,
    role: Role,
    namespace: str,
    service: str,
    pod: str,
    revision: str,
    host: str,
    port: int,
    metrics_port: int,
    **engine: Any,
) -> None:
    from phasewise_engine.serve import run_worker

    options = EngineOptions(**engine)
    if options.engine == "torch" and not options.model:
        raise click.UsageError("the torch engine needs --model")
    _run(
        run_worker(
            worker, Identity(namespace, service, role, pod, revision), options, host, port, metrics_port
        )
    )


def _run(process: Coroutine[Any, Any, None]) -> None:
    import uvloop

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for part in ("engine", "prefill", "decode", "router", "operator"):
        logging.getLogger(f"phasewise_{part}").setLevel(logging.INFO)
    if os.environ.get(PARENT_PIPE):
        threading.Thread(target=_exit_with_stdin, daemon=True).start()
    with _errors_to_status():
        uvloop.run(process)


def _exit_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def _errors_to_status() -> Iterator[None]:
    """End with the cause on one line, which is what status shows."""
    try:
        yield
    except Exception as error:
        cause = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        message = " ".join(str(cause).split())
        if not isinstance(cause, StartupError):
            traceback.print_exception(error)
            message = f"{type(cause).__name__}: {message}"
        _tell_kubernetes(message)
        raise click.ClickException(message) from None


def _tell_kubernetes(message: str) -> None:
    """The kubelet copies this file to the pod's status, where the operator reads it."""
    with suppress(OSError), open("/dev/termination-log", "r+") as log:
        log.write(message)
