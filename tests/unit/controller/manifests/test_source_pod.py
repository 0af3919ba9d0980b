"""The source pod's manifest."""

import pytest

from tests.unit.controller.world import World, alike

LABEL = "azure.workload.identity/use"


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        ({"storageUri": "oci://Team.azurecr.io:443/net:1", "serviceAccountName": "reader"}, "true"),
        ({"storageUri": "oci://team.azurecr.io/net:1"}, None),
        ({"storageUri": "oci://team.azurecr.io.test/net:1", "serviceAccountName": "reader"}, None),
        ({"storageUri": "https://team.azurecr.io/net.onnx", "serviceAccountName": "reader"}, None),
        ({"storageUri": "oci://a.azurecr.io/b", "serviceAccountName": "c", "podLabels": {LABEL: "false"}}, "false"),
    ],
)
def test_a_source_pod_asks_azures_webhook_for_an_identity_where_acr_is_read(spec, value):
    assert World(alike(1), pinned=False, **spec).object("Pod")["metadata"]["labels"].get(LABEL) == value
