"""One model goes through the faults that its owner can make. Each is met by doing what its remedy says, and no more."""

from itertools import count

import numpy as np
import onnx
import pytest

from e2e.models import tiny
from e2e.simulation import gpus
from tests import onnx_models

pytestmark = pytest.mark.long

_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
_REFETCH = "annotation enginefleet.dev/refetch"


def test_each_remedy_leads_on_to_the_next_fault_and_the_last_to_an_answer(lab, tmp_path):
    lab.hardware(one=[gpus.l4()])
    uri = lab.host(b"")
    file = lab.web.directory.joinpath(*uri.split("/")[-2:])
    file.unlink()
    uses_weights = tiny.times(2, width=256)
    uses_weights.graph.node[0].op_type = "Frobnicate"
    onnx.save(uses_weights, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    tokens = count()

    def told(reason, *words):
        remedy = lab.wait_failure("model", reason, timeout=60).remedy
        assert [word for word in words if word not in remedy] == [], remedy

    def upload(name, content):
        file.with_name(name).write_bytes(content)
        lab.kubectl("annotate", "imodel/model", f"enginefleet.dev/refetch={next(tokens)}", "--overwrite")

    lab.serve(
        "model",
        uri,
        runtime="absent",
        sha256="0" * 64,
        build={"precision": "fp16", "profiles": [{"z": {"min": [1], "opt": [1], "max": [1]}}]},
        acceleratorSelector={"products": ["H100"]},
        replicas=2,
    )

    told("RuntimeNotFound", "Set runtime")
    lab.edit("model", runtime="default", podLabels={"team": "a b"})

    told("InvalidSpec", "Correct the field")
    lab.edit("model", podLabels={"team": "a-b"}, serviceAccountName="reader")

    told("PodRejected", "missing service account")
    lab.kubectl("create", "serviceaccount", "reader")

    told("SourceNotFound", _REFETCH)
    upload("model.onnx", _POINTER)

    told("ChecksumMismatch", "update sha256")
    lab.edit("model", sha256=None)

    told("GitLFSPointer", _REFETCH)
    upload("model.onnx", (tmp_path / "model.onnx").read_bytes()[:100])

    told("CorruptONNX", _REFETCH)
    upload("model.onnx", (tmp_path / "model.onnx").read_bytes())

    told("MissingExternalData", "Put them beside it", _REFETCH)
    upload("weights.bin", (tmp_path / "weights.bin").read_bytes())

    told("InvalidProfile", "leave the profile out")
    lab.edit("model", build={"profiles": None})

    told("NoEligibleNodes", "Loosen acceleratorSelector")
    lab.edit("model", acceleratorSelector=None)

    told("UnsupportedOperator", "export the model without it", _REFETCH)
    lab.edit("model", validation=onnx_models.OVERFLOWING_SAMPLES)
    upload("model.onnx", onnx_models.overflowing().SerializeToString())

    told("AccuracyLoss", "build.precision: fp32")
    lab.edit("model", build={"precision": "fp32"})

    told("Unschedulable", "lower replicas")
    lab.edit("model", replicas=1)

    assert lab.wait("model", lambda s: s.state == "Ready").last_failure_info is None
    assert lab.infer("model", {"x": np.zeros((1, 32), np.float32)}).tolist() == [[0] * 32]
