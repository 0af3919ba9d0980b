"""The real API server that these tests share."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from e2e.cluster import toolchain
from e2e.cluster.control_plane import api_server
from e2e.cluster.shell import REPOSITORY, run, wait_until


@pytest.fixture(scope="session")
def kubeconfig() -> Iterator[Path]:
    """An admin's client of one real API server, shared by the whole run, with the CRDs applied."""
    with api_server() as path:
        kubectl = (toolchain.binary("kubectl"), f"--kubeconfig={path}", f"--cache-dir={path.parent / 'cache'}")
        run(*kubectl, "create", "--filename", REPOSITORY / "crds")
        wait_until("the CRDs", lambda: run(*kubectl, "get", "inferencemodels,gpunodes", "--output=json"))
        yield path
