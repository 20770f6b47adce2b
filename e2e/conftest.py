import uuid

import pytest

from e2e.kubectl import CONTEXT, IMAGE, SYSTEM, Namespace, helm, install_chart


@pytest.fixture(scope="session")
def system():
    if not CONTEXT or not IMAGE:
        pytest.exit("run this suite with `make e2e`", 2)
    namespace = Namespace(SYSTEM)
    if namespace.run(
        "get", "deployments", "-A", "--selector=app.kubernetes.io/name=phasewise", "--output=name"
    ):
        pytest.exit(f"Phasewise is already installed in {CONTEXT}, and two operators would fight", 2)
    namespace.create()
    try:
        install_chart()
        yield namespace
    finally:
        helm("uninstall", "phasewise", "--ignore-not-found")
        namespace.run("delete", "namespace", SYSTEM)


@pytest.fixture
def ns(system):
    namespace = Namespace(f"phasewise-{uuid.uuid4().hex[:8]}")
    namespace.create()
    yield namespace
    namespace.run("delete", "namespace", namespace.name, "--wait=false")
