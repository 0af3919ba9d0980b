"""The `.npz` file of `validation.samplesUri`: what is accepted, and how a bad one is refused."""

import io
import zipfile

import numpy as np
import pytest

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.inputs.sample_files import read_sample_file
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.task import SAMPLES_FILE
from tests.onnx_models import dense, save
from tests.unit.engine.specs import tensor

INPUTS = [tensor("in/x", -1, 2), tensor("ids", -1, -1, datatype="INT32"), tensor("speed", 1)]
CLEAN = {"in/x": np.float32([[1, 2]]), "ids": np.int32([[3, 4, 5]]), "speed": np.float32([1.5])}


@pytest.fixture
def path(tmp_path):
    return tmp_path / SAMPLES_FILE


def refusal(path, inputs=INPUTS) -> str:
    with pytest.raises(Failure) as raised:
        read_sample_file(path, inputs)
    assert raised.value.reason is Reason.INVALID_SAMPLES
    return raised.value.message


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"in/x": [[1.0, 2.0]], "ids": [[3, 4, 5]], "speed": 1.5},
        {"in/x": [1, 2], "ids": [3.0, 4.0, 5.0]},
        {"in/x": np.array([[1, 2]], ">f4", order="F")},
        {"labels": np.array([{"never": "read"}])},
    ],
    ids=["clean", "python-numbers", "no-batch-axis", "big-endian", "other-arrays"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(path, write, changes):
    write(path, **CLEAN | changes)
    (sample,) = read_sample_file(path, INPUTS)
    for name, array in CLEAN.items():
        np.testing.assert_array_equal(sample[name], array, strict=True)


def test_labels_make_several_samples(path):
    np.savez(path, **{"short/x": np.ones((1, 2)), "long/x": np.ones((1, 9))})
    assert [sample["x"].shape for sample in read_sample_file(path, [tensor("x", -1, -1)])] == [(1, 2), (1, 9)]


def test_the_only_input_needs_no_name(path):
    np.savez(path, np.ones((5, 2)))
    assert read_sample_file(path, [tensor("x", 1, 2)])[0]["x"].shape == (5, 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ids": None, "idz": [[1]]}, "holds in/x, speed, idz, but each sample needs the model's inputs: in/x, ids,"),
        ({"in/x": [[1, 2, 3]]}, "gives 'in/x' the shape [1, 3], but the model has [-1, 2]"),
        ({"in/x": np.ones((0, 2))}, "0 rows"),
        ({"in/x": [[1, np.nan]]}, "the value nan"),
        ({"in/x": [[1, 1e300]]}, "the value 1e+300, which is no valid FP32"),
        ({"ids": [[0.5]]}, "the value 0.5, which is no valid INT32"),
        ({"ids": [[2**40]]}, "no valid INT32"),
        ({"ids": [["cat"]]}, "not real numbers"),
        ({"ids": np.array([[1], [1, 2]], object)}, "Python objects, which are never unpickled"),
    ],
)
def test_what_does_not_fit_is_named(path, changes, words):
    np.savez(path, **{name: array for name, array in (CLEAN | changes).items() if array is not None})
    assert words in refusal(path)


def test_a_cut_or_foreign_file_is_refused(path):
    np.savez(path, **CLEAN)
    whole = path.read_bytes()
    for content in (b"", b"<html>", whole[:-30], whole.replace(b"NUMPY", b"GRUMP")):
        path.write_bytes(content)
        assert "was not written by numpy.savez" in refusal(path)


def test_a_small_file_that_unpacks_hugely_is_not_unpacked(path):
    np.savez_compressed(path, x=np.zeros((257, 1 << 20), np.uint8))
    assert path.stat().st_size < 1 << 20
    assert "unpacks to 257 MiB; the limit is 256 MiB" in refusal(path, [tensor("x", -1, -1)])


@pytest.mark.parametrize("length", [1 << 20, 1 << 45])
def test_a_header_that_promises_more_than_the_file_holds(path, length):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (length,)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert refusal(path, [tensor("x", -1)])


def test_samples_are_checked_with_the_model_before_any_gpu(path, tmp_path):
    np.savez(path, x=np.ones((1, 31)))
    with pytest.raises(Failure, match=r"the shape \[1, 31\]"):
        check_onnx_file(save(dense(), tmp_path))
