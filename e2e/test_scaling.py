"""Each pool follows its own load, through two routers and a real Prometheus."""

from contextlib import contextmanager

from e2e.kubectl import LABEL
from tests.support.resources import SIMULATED, resource

OWNED_KINDS = "all,configmaps,controllerrevisions,endpointslices"


@contextmanager
def load(ns, rate, prompt, answer):
    """`phasewise bench` in a pod, so that its requests pass through the Service."""
    pod = ns.get("deployment", "chat-router")["spec"]["template"]["spec"]
    lengths = [f"--input-tokens={prompt}", f"--output-tokens={answer}"]
    main = {key: pod["containers"][0][key] for key in ("name", "image", "securityContext")}
    main["command"] = [
        "phasewise",
        "bench",
        f"--url={ns.status().url}",
        f"--rate={rate}",
        "--duration=10m",
        *lengths,
    ]
    spec = {
        "containers": [main],
        "securityContext": pod["securityContext"],
        "terminationGracePeriodSeconds": 0,
    }
    ns.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "load"}, "spec": spec})
    yield
    ns.run("delete", "pod", "load")


def grown_pools(ns):
    return {message.split()[0] for reason, message in ns.events() if reason == "ScaledUp"}


def ready(ns):
    status = ns.status()
    return status.prefill.ready_replicas, status.decode.ready_replicas


def test_pools_grow_alone_hold_while_blind_shrink_when_idle_and_leave_nothing(ns, system):
    pool = {"gpus": 0, "maxReplicas": 3}
    manifest = resource(engine=SIMULATED, prefill=pool, decode=pool, scaling={"scaleDownDelay": "5s"})
    ns.apply(manifest)
    assert ns.until_condition("MetricsAvailable", "True").simulated
    ns.run("rollout", "status", "deployment/chat-router")
    assert len(ns.names("pods", f"{LABEL}/role=router")) == 2

    with load(ns, rate=7, prompt=4000, answer=4):
        ns.until(lambda: ready(ns) == (3, 1))
        assert grown_pools(ns) == {"prefill"}
        assert "unchanged" in ns.run("apply", "--filename=-", body=manifest)
        assert ns.get("pwsvc", "chat")["metadata"]["generation"] == 1
        system.run("scale", "deployment/phasewise-prometheus", "--replicas=0")
        ns.until_condition("MetricsAvailable", "False", "Prometheus at phasewise-prometheus")
    system.run("rollout", "restart", "deployment/phasewise-operator")
    system.run("rollout", "status", "deployment/phasewise-operator")
    ns.patch("pwsvc", "chat", {"spec": {"slo": {"window": "4m"}}})
    ns.until(lambda: ns.status().observed_generation == 2)
    assert (ready(ns), ns.status().prefill.reason) == ((3, 1), "MetricsMissing")
    system.run("scale", "deployment/phasewise-prometheus", "--replicas=1")
    ns.until(lambda: ready(ns) == (1, 1))

    ns.run("delete", "events", "--field-selector=source=phasewise")
    with load(ns, rate=6, prompt=100, answer=900):
        ns.until(lambda: ready(ns)[1] >= 2)
        assert grown_pools(ns) == {"decode"}
    ns.until(
        lambda: ready(ns) == (1, 1) and ns.status().prefill.reason == ns.status().decode.reason == "Idle"
    )

    assert ns.names(OWNED_KINDS)
    ns.run("delete", "pwsvc", "chat")
    ns.until(lambda: ns.run("get", OWNED_KINDS, "--output=name").split() == ["configmap/kube-root-ca.crt"])
