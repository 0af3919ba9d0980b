import numpy as np
import pytest

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Reason
from enginefleet.engine.task import MODEL_FILE, SAMPLES_FILE
from enginefleet.transfer.offer import samples_beside
from enginefleet.transfer.tree import file_digest, joint_digest, tree_digest
from tests.servers.base import Reply
from tests.servers.files import FileServer
from tests.unit.source.models import write_model


@pytest.fixture
def samples(site, web):
    write_model(site / "m.onnx")
    np.savez(site / "s.npz", x0=np.ones((1, 4), np.float32))
    return f"{web.url}/s.npz"


@pytest.mark.parametrize("weights", [[], ["w"]])
def test_samples_have_a_digest_and_a_directory_of_their_own(pod, site, web, samples, weights):
    write_model(site / "m.onnx", *weights)
    web.token, secret = "sesame", {"HTTP_BEARER_TOKEN": "sesame"}
    plain = pod.fetch(f"{web.url}/m.onnx", secret)
    fetched = pod.fetch(f"{web.url}/m.onnx", secret, samples_uri=samples)
    assert fetched.digest == tree_digest(pod.directory) == plain.digest
    assert fetched.samples.digest == tree_digest(samples_beside(pod.directory)) == file_digest(site / "s.npz")
    assert fetched.sha256 == (file_digest(site / "m.onnx") if weights else None)


def test_either_part_is_fetched_without_the_other(pod, site, web, samples):
    model = pod.fetch(f"{web.url}/m.onnx", samples_uri=f"{web.url}/gone.npz", parts=["model"])
    only_samples = {"samples_uri": samples, "parts": ["samples"], "digest": model.digest, "inputs": model.inputs}
    pinned = pod.fetch(f"{web.url}/gone.onnx", **only_samples).samples.digest
    assert pinned == file_digest(site / "s.npz")
    assert model.samples is None
    assert pod.files() == {}
    np.savez(site / "s.npz", other=np.ones((1, 4), np.float32))
    assert pod.reason(f"{web.url}/gone.onnx", **only_samples) is Reason.INVALID_SAMPLES
    assert pod.reason(f"{web.url}/gone.onnx", samples_digest=pinned, **only_samples) is Reason.SOURCE_CHANGED


def test_a_digest_of_the_model_and_its_samples_together_is_accepted(pod, site, web, samples):
    digests = {MODEL_FILE: file_digest(site / "m.onnx"), SAMPLES_FILE: file_digest(site / "s.npz")}
    asked = {"samples_uri": samples, "expected_digest": joint_digest(digests)}
    for pinned in ({}, {"parts": ["model"], "samples_digest": digests[SAMPLES_FILE]}):
        assert pod.fetch(f"{web.url}/m.onnx", **asked, **pinned).digest == digests[MODEL_FILE]
    np.savez(site / "s.npz", x0=np.zeros((1, 4), np.float32))
    assert pod.reason(f"{web.url}/m.onnx", **asked) is Reason.CHECKSUM_MISMATCH


def test_samples_come_from_the_models_pvc_or_their_own(pod, site, samples, tmp_path):
    claims = {"claim_directory": str(site)}
    first = pod.fetch("pvc://a/m.onnx", samples_uri="pvc://a/s.npz", **claims)
    (tmp_path / "b").mkdir()
    (site / "s.npz").rename(tmp_path / "b/s.npz")
    claims["samples_claim_directory"] = str(tmp_path / "b")
    assert pod.fetch("pvc://a/m.onnx", samples_uri="pvc://b/s.npz", **claims) == first


def test_bad_samples_are_named(pod, site, web, samples):
    def failure(uri, **fields):
        found = pod.failure("pvc://a/m.onnx", samples_uri=uri, claim_directory=str(site), **fields)
        assert "validation.samplesUri" in found.message
        assert "sesame" not in found.message
        return found.reason

    assert failure(f"{web.url}/absent.npz?sig=sesame") is Reason.SOURCE_NOT_FOUND
    assert failure(f"{web.url}/m.onnx") is Reason.INVALID_SAMPLES
    assert failure(samples, policy=SourcePolicy(schemes=["pvc"])) is Reason.SOURCE_FORBIDDEN
    with FileServer(site) as large:
        large.next_replies = [Reply(200, b"", {"Content-Length": str((256 << 20) + 1)})]
        assert failure(f"{large.url}/s.npz") is Reason.MODEL_TOO_LARGE
