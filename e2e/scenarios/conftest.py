import os

import pytest

from e2e.cluster.provider import get_cluster
from e2e.cluster.requirements import NoProviderError
from e2e.harness.lab import open_lab, post_mortem
from e2e.harness.prometheus import prometheus
from e2e.images import gateway, product
from enginefleet.kube import kinds

_RELEASES = {"0.1.0": "31f67c6", "0.2.0": "448ae02"}


@pytest.fixture(scope="session")
def earlier_releases():
    return {version: product.build_release(commit) for version, commit in _RELEASES.items()}


@pytest.fixture(scope="session")
def gateway_image():
    return gateway.gateway_image()


@pytest.fixture(scope="session")
def shared_lab(request):
    try:
        cluster = get_cluster("e2e")
    except NoProviderError as error:
        pytest.skip(str(error))
    for download in ("earlier_releases", "gateway_image"):  # the cluster's network has no route out
        if any(download in item.fixturenames for item in request.session.items):
            request.getfixturevalue(download)
    with open_lab(cluster, keep=bool(os.environ.get("KEEP_CLUSTER"))) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """With no model, in a fresh namespace that enforces the `restricted` Pod Security Standard."""
    shared_lab.new_namespace()
    yield shared_lab
    print(post_mortem(shared_lab))  # shown only if the test failed
    shared_lab.clear()
    shared_lab.end_dra()


@pytest.fixture(scope="module")
def module_lab(shared_lab):
    shared_lab.new_namespace()
    yield shared_lab
    shared_lab.clear()
    shared_lab.end_dra()


@pytest.fixture
def served(module_lab, request):
    """A lab in which `model` is ready, as the module's `deploy` left it. A test that passes hands it on."""
    if not module_lab.kube.get(kinds.INFERENCE_MODEL, module_lab.namespace, "model"):
        request.module.deploy(module_lab)
    module_lab.wait("model", lambda status: status.state == "Ready" and status.replicas == status.available_replicas)
    failures = request.session.testsfailed
    yield module_lab
    if request.session.testsfailed > failures:
        print(post_mortem(module_lab))
        module_lab.clear()
        module_lab.new_namespace()


@pytest.fixture
def reinstall(lab):
    """Upgrades the chart with other values, until the test ends."""
    yield lab.install
    lab.install()


@pytest.fixture(scope="session")
def monitor(shared_lab, tmp_path_factory):
    with prometheus(shared_lab, tmp_path_factory.mktemp("prometheus")) as server:
        yield server
