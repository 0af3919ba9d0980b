import numpy as np
import pytest

from enginefleet.api.fetch import SourcePolicy
from enginefleet.diagnosis import Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.transfer.tree import tree_digest
from tests.servers.base import Reply
from tests.servers.files import FileServer
from tests.unit.source.models import write_model


@pytest.fixture
def samples(site, web):
    write_model(site / "m.onnx")
    np.savez(site / "s.npz", x0=np.ones((1, 4), np.float32))
    return f"{web.url}/s.npz"


@pytest.mark.parametrize("weights", [[], ["w"]])
def test_samples_change_the_digest_and_not_the_models(pod, site, web, samples, weights):
    write_model(site / "m.onnx", *weights)
    web.token, secret = "sesame", {"HTTP_BEARER_TOKEN": "sesame"}
    plain = pod.fetch(f"{web.url}/m.onnx", secret)
    fetched = pod.fetch(f"{web.url}/m.onnx", secret, samples_uri=samples)
    assert (plain.model_digest, fetched.model_digest) == (None, plain.digest)
    assert fetched.digest == tree_digest(pod.directory) != plain.digest
    assert pod.files()[SAMPLES_FILE] == (site / "s.npz").read_bytes()


def test_samples_come_from_the_models_claim_or_their_own(pod, site, samples, tmp_path):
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
    write_model(site / "m.onnx", SAMPLES_FILE)
    assert failure(samples) is Reason.UNSAFE_EXTERNAL_DATA
