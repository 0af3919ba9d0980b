"""`spec.digest`, and the refusal where `sha256` is not enough."""

import hashlib

import pytest

from e2e.models.checkpoints import tiny_llama
from enginefleet.api.model import ModelSpec
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS
from enginefleet.source.local import local_digest
from tests.unit.source.models import write_model


def test_zeroed_weights_pass_sha256_and_not_the_digest(pod, site, web):
    sha256 = hashlib.sha256(write_model(site / "net.onnx", "w")).hexdigest()
    uri, digest = f"{web.url}/net.onnx", local_digest(FORMATS["onnx"], site / "net.onnx")
    assert pod.fetch(uri, expected_digest=digest.upper()).digest == digest
    (site / "w").write_bytes(bytes(16))
    pod.fetch(uri, sha256=sha256)
    assert pod.reason(uri, sha256=sha256, expected_digest=digest) is Reason.CHECKSUM_MISMATCH


@pytest.mark.parametrize("named", [".", "config.json", "model.safetensors"])
def test_a_local_checkpoint_has_the_digest_of_what_is_fetched(pod, site, web, named):
    (tiny_llama(site) / "README.md").write_text("not fetched")
    assert local_digest(FORMATS["tensorrt-llm"], site / named) == pod.fetch(web.url, format="tensorrt-llm").digest


def test_only_a_checksum_that_leaves_files_out_is_faulted():
    spec = ModelSpec(storage_uri="s3://bucket/m.onnx", sha256="A" * 64)
    assert FORMATS["onnx"].unpinned_files(spec, "b" * 64).endswith(f"set digest: {'b' * 64}")
    assert FORMATS["onnx"].unpinned_files(spec, "a" * 64) is None
    for change in ({"sha256": None}, {"digest": "b" * 64}, {"storage_uri": f"oci://r.test/m@sha256:{'c' * 64}"}):
        assert FORMATS["onnx"].unpinned_files(spec.replace(**change), "b" * 64) is None
