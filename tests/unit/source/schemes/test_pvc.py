import os

import pytest

from enginefleet.diagnosis import Reason
from tests.unit.source.models import WEIGHTS, model_bytes, write_model


def test_a_model_is_copied_from_the_pvc(pod, site):
    content = write_model(site / "d" / "m.onnx", "deep/w")
    pod.fetch("pvc://claim/d/m.onnx", claim_directory=str(site))
    assert pod.files() == {"model.onnx": content, "deep/w": WEIGHTS}


def test_a_hugging_face_cache_can_be_read(pod, site):
    write_model(site / "blobs" / "m.onnx", "w")
    (site / "snapshot").mkdir()
    for name in ("m.onnx", "w"):
        (site / "snapshot" / name).symlink_to(f"../blobs/{name}")
    pod.fetch("pvc://claim/snapshot/m.onnx", claim_directory=str(site))
    assert pod.files()["w"] == WEIGHTS


@pytest.mark.parametrize("path", ["../outside.onnx", "link.onnx"])
def test_the_model_stays_in_the_pvc(pod, site, path):
    write_model(site.parent / "outside.onnx")
    (site / "link.onnx").symlink_to(site.parent / "outside.onnx")
    assert pod.reason(f"pvc://claim/{path}", claim_directory=str(site)) is Reason.SOURCE_FORBIDDEN


def test_weights_stay_in_the_models_directory(pod, site):
    (site / "d").mkdir()
    (site / "d" / "m.onnx").write_bytes(model_bytes("w"))
    (site / "other").write_bytes(WEIGHTS)
    (site / "d" / "w").symlink_to("../other")
    assert pod.reason("pvc://claim/d/m.onnx", claim_directory=str(site)) is Reason.UNSAFE_EXTERNAL_DATA


@pytest.mark.parametrize("name", ["absent", "pipe", "loop", "."])
def test_only_a_plain_file_is_a_model(pod, site, name):
    os.mkfifo(site / "pipe")
    (site / "loop").symlink_to("loop")
    assert pod.reason(f"pvc://claim/{name}", claim_directory=str(site)) is Reason.SOURCE_NOT_FOUND
