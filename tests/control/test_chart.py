import json
import subprocess

import pytest
import yaml

from phasewise_cli.main import main
from tests.support.files import ROOT, program

CHART = ROOT / "charts/phasewise"


def helm_template(values, *flags):
    command = [
        program("helm"),
        "template",
        "pw",
        CHART,
        "--namespace=ops",
        "--kube-version=1.34",
        "--values=-",
        *flags,
    ]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, *flags):
    result = helm_template(values, *flags)
    assert result.returncode == 0, result.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout) if each
    }


def operator_flags(objects):
    (container,) = objects["Deployment", "pw-phasewise-operator"]["spec"]["template"]["spec"]["containers"]
    return main.commands["operator"].make_context("operator", list(container["args"])).params


def test_by_default_it_bundles_a_prometheus_and_names_all_three_images():
    objects = render({"image": {"repository": "example.com/pw", "tag": "1"}})
    flags = operator_flags(objects)
    assert flags["prometheus_url"] == "http://pw-phasewise-prometheus.ops.svc:9090"
    assert ("Service", "pw-phasewise-prometheus") in objects
    assert [flags[name] for name in ("image", "cpu_image", "cuda_image")] == [
        f"example.com/pw:1{suffix}" for suffix in ("", "-cpu", "-cuda")
    ]


def test_with_your_prometheus_it_bundles_none_and_adds_a_pod_monitor_where_it_can():
    values = {
        "prometheus": {"url": "http://mine:9090", "matchers": {"cluster": 'a: "b", c'}},
        "podMonitor": {"labels": {"release": "stack"}, "interval": "30s"},
    }
    assert not [key for key in render(values) if "prometheus" in key[1] or key[0] == "PodMonitor"]
    objects = render(values, "--api-versions=monitoring.coreos.com/v1/PodMonitor")
    monitor = objects["PodMonitor", "pw-phasewise"]
    assert monitor["metadata"]["labels"]["release"] == "stack"
    assert monitor["spec"]["podMetricsEndpoints"] == [{"port": "metrics", "interval": "30s"}]
    assert operator_flags(objects)["prometheus_url"] == "http://mine:9090"
    assert operator_flags(objects)["prometheus_matcher"] == ('cluster=a: "b", c',)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"prometheus": {"ulr": "http://x"}}, "ulr"),
        ({"prometheus": {"url": "mine:9090"}}, "url"),
        ({"podMonitor": {"interval": "5m"}}, "interval"),
    ],
)
def test_the_schema_refuses_a_bad_value_by_name(values, named):
    result = helm_template(values)
    assert result.returncode != 0
    assert named in result.stderr


def test_no_role_has_a_wildcard_reads_secrets_or_writes_a_spec():
    rules = [
        rule for (kind, _), each in render({}).items() if kind == "ClusterRole" for rule in each["rules"]
    ]
    granted = {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}
    assert not [pair for pair in granted if "*" in pair or "secrets" in pair]
    assert {verb for resource, verb in granted if resource in ("inferenceservices", "pods")} == {
        "list",
        "watch",
    }
