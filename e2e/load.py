"""Load on the service `chat`, and what it does to the pools."""

from contextlib import contextmanager


def start_bench(ns, *flags, trace=None):
    """`phasewise bench` in the pod `load`, so that its requests pass through the Service."""
    pod = ns.get("deployment", "chat-router")["spec"]["template"]["spec"]
    main = {key: pod["containers"][0][key] for key in ("name", "image", "securityContext")}
    main["command"] = ["phasewise", "bench", f"--url={ns.status().url}", *flags]
    spec = {
        "containers": [main],
        "securityContext": pod["securityContext"],
        "restartPolicy": "Never" if trace else "Always",
        "terminationGracePeriodSeconds": 0,
    }
    if trace:
        ns.run("create", "configmap", "trace", f"--from-file=trace.csv={trace}")
        main["command"].append("--trace=/trace/trace.csv")
        main["volumeMounts"] = [{"name": "trace", "mountPath": "/trace"}]
        spec["volumes"] = [{"name": "trace", "configMap": {"name": "trace"}}]
    ns.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "load"}, "spec": spec})


@contextmanager
def load(ns, rate, prompt, answer):
    start_bench(
        ns, f"--rate={rate}", "--duration=10m", f"--input-tokens={prompt}", f"--output-tokens={answer}"
    )
    yield
    ns.run("delete", "pod", "load")


def grown_pools(ns):
    return {message.split()[0] for reason, message in ns.events() if reason == "ScaledUp"}


def ready(ns):
    status = ns.status()
    return status.prefill.ready_replicas, status.decode.ready_replicas
