"""The real API server that these tests share."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from e2e.cluster.control_plane import api_server, create_crds


@pytest.fixture(scope="session")
def kubeconfig() -> Iterator[Path]:
    """An admin's client of one real API server, shared by the whole run, with the CRDs applied."""
    with api_server() as path:
        create_crds(path)
        yield path
