"""The file at a model's URI is overwritten, and the model's spec is edited."""

import io
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest

from e2e.models import tiny
from e2e.simulation import gpus

pytestmark = pytest.mark.long


def test_only_an_edit_that_asks_for_other_weights_gets_them(lab):
    def factor():
        return int(lab.infer("model", tiny.X)[0, 0])

    def rolled_out():
        return lab.wait("model", lambda status: status.state == "Ready" and not status.history.roll)

    lab.hardware(one=[gpus.l4(), gpus.l4()])
    uri = lab.host(tiny.times(2))
    path = lab.web.directory / urlsplit(uri).path.lstrip("/")
    lab.serve("model", uri)
    first = rolled_out()

    onnx.save(tiny.times(3), path)
    np.savez(samples := io.BytesIO(), **tiny.X)
    lab.edit("model", validation={"samplesUri": lab.host(samples.getvalue())})
    verified = rolled_out()
    assert verified.source.digest == first.source.digest
    assert factor() == 2
    assert verified.serving_revision != first.serving_revision
    assert [entry.real_samples for entry in verified.gpu_classes] != [e.real_samples for e in first.gpu_classes]

    lab.kubectl("annotate", "imodel/model", "enginefleet.dev/refetch=1")
    newer = lab.wait("model", lambda status: status.source.digest != first.source.digest).source.digest
    lab.wait("model", lambda status: status.history.last_good.revision.source_digest == newer)
    rolled_out()  # Ready also waits for the routers to drop the old pod
    assert factor() == 3
    (event,) = (event["message"] for event in lab.events("model") if event["reason"] == "WeightsChanged")
    assert f"from {first.source.digest} to {newer}" in event

    path.unlink()
    lab.edit("model", digest=first.source.digest)
    assert rolled_out().serving_revision == verified.serving_revision
    assert factor() == 2
