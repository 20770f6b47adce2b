"""The bundled Prometheus, through the API server."""

import json
from urllib.parse import quote

from e2e.kubectl import SYSTEM, Namespace


def ask(route):
    proxy = f"/api/v1/namespaces/{SYSTEM}/services/phasewise-prometheus:9090/proxy"
    return json.loads(Namespace(SYSTEM).run("get", f"--raw={proxy}/api/v1/{route}"))["data"]


def query(expression):
    """The values that are numbers."""
    values = [each["value"][1] for each in ask(f"query?query={quote(expression)}")["result"]]
    return [float(value) for value in values if value != "NaN"]
