"""Reading an ONNX file and its external data, and refusing those that are damaged or cannot be served."""

import onnx
import pytest

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.loading import external_files, read_graph
from enginefleet.engine.onnx.model_check import check_onnx_file
from tests.onnx_models import dense, encoder, normal, parse, save
from tests.unit.engine.specs import tensor

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"


def refusal(path) -> Failure:
    with pytest.raises(Failure) as raised:
        check_onnx_file(path)
    return raised.value


def with_weights_at(directory, **entries):
    path = save(dense(), directory, "weights")
    model = onnx.load(path, load_external_data=False)
    stored = model.graph.initializer[0].external_data
    del stored[:]
    for key, value in entries.items():
        stored.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
    return path


def test_inputs_come_with_tritons_types_and_dynamic_axes(tmp_path):
    names = ("input_ids", "attention_mask", "token_type_ids")
    assert check_onnx_file(save(encoder(), tmp_path)) == [tensor(name, -1, -1, datatype="INT64") for name in names]


def test_initializers_that_an_old_exporter_lists_as_inputs_are_left_out(tmp_path):
    model = parse("g (float[?, 2] x, float[2] w) => (float[?, 2] y) { y = Add(x, w) }", w=normal(2))
    assert check_onnx_file(save(model, tmp_path)) == [tensor("x", -1, 2)]


@pytest.mark.parametrize("file", ["model.onnx", "weights"])
@pytest.mark.parametrize(
    ("content", "reason", "words"),
    [
        (LFS_POINTER, Reason.GIT_LFS_POINTER, "git-LFS pointer"),
        (b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"), Reason.GIT_LFS_POINTER, "git-LFS pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>" * 100, Reason.CORRUPT_ONNX, "HTML or XML page"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', Reason.CORRUPT_ONNX, "HTML or XML page"),
        (b'{"error": "Entry not found"}', Reason.CORRUPT_ONNX, "cut short"),
        (b"", Reason.CORRUPT_ONNX, "cut short"),
    ],
    ids=["lfs", "lfs-from-windows", "html", "xml", "json", "empty"],
)
def test_a_pointer_or_error_page_in_place_of_a_file_is_named(tmp_path, file, content, reason, words):
    path = save(dense(), tmp_path, "weights")
    (tmp_path / file).write_bytes(content)
    failure = refusal(path)
    assert failure.reason == reason
    assert words in failure.message


def test_a_file_cut_at_any_byte_is_corrupt(tmp_path):
    model = parse("g (float[?, 2] x) => (float[?, 2] y) { y = Add(x, w) }", w=normal(2))
    del model.opset_import[1:]
    whole, path = model.SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert refusal(path).reason is Reason.CORRUPT_ONNX, length


def test_a_file_beyond_protobufs_limit_is_not_read(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.truncate(2**31)
    assert refusal(tmp_path / "model.onnx").reason is Reason.MODEL_TOO_LARGE


def test_external_data_is_listed_with_its_size(tmp_path):
    path = save(dense(), tmp_path, "data/weights.bin")
    assert external_files(read_graph(path)) == {"data/weights.bin": 32 * 16 * 4}
    assert check_onnx_file(path) == [tensor("x", -1, 32)]


def test_missing_external_data_is_named(tmp_path):
    failure = refusal(with_weights_at(tmp_path, location="model.onnx_data"))
    assert failure.reason == Reason.MISSING_EXTERNAL_DATA
    assert "'model.onnx_data'" in failure.message


@pytest.mark.parametrize("extent", [{"offset": "1", "length": "2048"}, {"offset": "1"}])
def test_short_external_data_is_found_even_without_a_stated_length(tmp_path, extent):
    failure = refusal(with_weights_at(tmp_path, location="weights", **extent))
    assert str(failure) == "CorruptONNX: the weights file 'weights' is cut short: 2048 of 2049 bytes"


@pytest.mark.parametrize("location", ["../weights", "data/../../weights", "/weights", "", "."])
def test_external_data_stays_in_the_models_directory(tmp_path, location):
    assert refusal(with_weights_at(tmp_path, location=location)).reason is Reason.UNSAFE_EXTERNAL_DATA


def test_external_data_is_found_inside_a_subgraph():
    model = parse(
        """g (bool[1] c) => (float[1] y) { y = If(c) <
            then_branch = a () => (float[1] r) { r = Constant<value = float[1] {1}>() },
            else_branch = b () => (float[1] s) { s = Constant<value = float[1] {2}>() }> }"""
    )
    hidden = model.graph.node[0].attribute[0].g.node[0].attribute[0].t
    hidden.data_location = onnx.TensorProto.EXTERNAL
    hidden.external_data.add(key="location", value="branch")
    assert external_files(model) == {"branch": 4}


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ("(double[1] x) => (float[1] y)", "input 'x' has type DOUBLE"),
        ("(string[1] x) => (float[1] y)", "input 'x' has type STRING"),
        ("(float[1] x) => (int16[1] y)", "output 'y' has type INT16"),
        ("(float[1] x) => (seq(float[1]) y)", "output 'y' has type sequence_type"),
        ("(float[] x) => (float[1] y)", "input 'x' does not say how many dimensions"),
        ("(float[1] x) => (float[1] y, float[1] x)", "'x' is both an input and an output"),
    ],
)
def test_what_triton_cannot_serve_is_named(tmp_path, signature, words):
    failure = refusal(save(parse(f"g {signature} {{ y = Identity(x) }}"), tmp_path))
    assert failure.reason == Reason.UNSUPPORTED_DATA_TYPE
    assert words in failure.message


def test_a_type_from_a_later_onnx_is_refused_by_number(tmp_path):
    model = dense()
    model.graph.input[0].type.tensor_type.elem_type = 99
    assert "input 'x' has type 99" in refusal(save(model, tmp_path)).message
