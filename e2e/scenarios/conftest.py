import os

import pytest

from e2e.cluster.provider import NoProviderError, get_cluster
from e2e.lab import open_lab, system_logs
from e2e.prometheus import prometheus


@pytest.fixture(scope="session")
def shared_lab():
    try:
        cluster = get_cluster("e2e")
    except NoProviderError as error:
        pytest.skip(str(error))
    with open_lab(cluster, keep=bool(os.environ.get("KEEP_CLUSTER"))) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """With no model, in a fresh namespace that enforces the `restricted` Pod Security Standard."""
    shared_lab.new_namespace()
    yield shared_lab
    # Shown only if the test failed.
    print(shared_lab.cluster.kubectl("get", "imodel,gpunodes,pods", "-A", "-o=wide"), system_logs(shared_lab))
    shared_lab.clear()


@pytest.fixture
def reinstall(lab):
    """Upgrades the chart with other values, until the test ends."""
    yield lab.install
    lab.install()


@pytest.fixture(scope="session")
def monitor(shared_lab, tmp_path_factory):
    with prometheus(shared_lab, tmp_path_factory.mktemp("prometheus")) as server:
        yield server
