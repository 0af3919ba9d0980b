"""The config.pbtxt that is generated for a TensorRT plan."""

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from enginefleet.api.interface import Interface
from enginefleet.api.spec.build import TritonOptions
from enginefleet.engine.onnx.graph.loading import _SERVABLE_TYPES
from enginefleet.engine.triton.batching import dynamic_batching_status
from enginefleet.engine.triton.config import render_config
from enginefleet.engine.triton.profile_selection import shapes_by_profile
from tests.unit.engine.specs import span, tensor

BATCHED = Interface(
    inputs=[tensor("ids", -1, -1, datatype="INT64"), tensor("length", -1, datatype="INT32")],
    outputs=[tensor("hidden", -1, -1, 8), tensor("score", -1, datatype="FP16")],
    max_batch_size=32,
    accepted_shapes=[
        {"ids": span([1, 1], [8, 64], [4, 16]), "length": span([1], [8], [4])},
        {"ids": span([9, 1], [32, 64]), "length": span([9], [32])},
    ],
)
UNBATCHED = BATCHED.replace(max_batch_size=0)


def parsed(interface: Interface, **options) -> dict:
    by_profile = shapes_by_profile(interface, [], lambda _: True)
    triton = TritonOptions(**options)
    text = render_config(
        "model", interface.replace(joining=dynamic_batching_status(interface, triton)), triton, by_profile
    )
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    return json_format.MessageToDict(config, preserving_proto_field_name=True)


def test_a_batching_model_in_full():
    assert parsed(BATCHED) == {
        "name": "model",
        "backend": "tensorrt",
        "max_batch_size": 32,
        "input": [
            {"name": "ids", "data_type": "TYPE_INT64", "dims": ["-1"]},
            {"name": "length", "data_type": "TYPE_INT32", "dims": ["1"], "reshape": {}},
        ],
        "output": [
            {"name": "hidden", "data_type": "TYPE_FP32", "dims": ["-1", "8"]},
            {"name": "score", "data_type": "TYPE_FP16", "dims": ["1"], "reshape": {}},
        ],
        "instance_group": [{"count": 1, "profile": ["0", "1"]}],
        "dynamic_batching": {},
    }


def test_without_batching_every_axis_is_written_and_nothing_reshaped():
    config = parsed(UNBATCHED)
    tensors = config["input"] + config["output"]
    assert [entry["dims"] for entry in tensors] == [["-1", "-1"], ["-1"], ["-1", "-1", "8"], ["-1"]]
    assert not any("reshape" in entry for entry in tensors)
    assert not {"max_batch_size", "dynamic_batching"} & config.keys()


@pytest.mark.parametrize("datatype", _SERVABLE_TYPES.values())
def test_triton_knows_every_type_that_the_model_check_admits(datatype):
    interface = UNBATCHED.replace(outputs=[tensor("y", 1, datatype=datatype)])
    assert parsed(interface)["output"][0]["data_type"] == f"TYPE_{datatype}"


def test_the_options_arrive():
    batcher = {"preferredBatchSizes": [8, 32], "maxQueueDelayMicroseconds": 500}
    config = parsed(BATCHED, dynamic_batching=batcher, instance_count=3, cuda_graphs=True)
    assert config["dynamic_batching"] == {"preferred_batch_size": [8, 32], "max_queue_delay_microseconds": "500"}
    assert config["instance_group"][0]["count"] == 3
    assert config["optimization"] == {"cuda": {"graphs": True}}


def test_the_batcher_is_withheld_on_request_or_when_it_could_form_a_batch_that_no_profile_takes():
    few_long = {"ids": span([1, 1], [4, 512]), "length": span([1], [4])}
    uneven = BATCHED.replace(accepted_shapes=[*BATCHED.accepted_shapes, few_long])
    for config in (parsed(BATCHED, dynamic_batching={"enabled": False}), parsed(uneven)):
        assert config["max_batch_size"] == 32
        assert "dynamic_batching" not in config


@pytest.mark.parametrize(
    ("interface", "expected"),
    [
        (BATCHED, [(4, ["16"], ["1"]), (32, ["64"], ["1"])]),
        (UNBATCHED, [(1, ["4", "16"], ["4"]), (1, ["32", "64"], ["32"])]),
    ],
)
def test_warm_up_sends_zeros_at_each_profiles_usual_shape(interface, expected):
    requests = parsed(interface, warmup=True)["model_warmup"]
    assert [(r["batch_size"], r["inputs"]["ids"]["dims"], r["inputs"]["length"]["dims"]) for r in requests] == expected
    assert all(entry["zero_data"] for request in requests for entry in request["inputs"].values())


@pytest.mark.parametrize("name", ["input:0", "/model/Add_output_0", 'a" }\nbackend: "python', "a\\b # c", "größe 图"])
def test_an_odd_name_stays_text(name):
    interface = Interface(
        inputs=[tensor(name, 1)], outputs=[tensor(f"{name}!", 1)], accepted_shapes=[{name: span([1], [1])}]
    )
    config = parsed(interface, warmup=True)
    assert config["backend"] == "tensorrt"
    assert config["input"][0]["name"] == name
    assert config["output"][0]["name"] == f"{name}!"
    assert list(config["model_warmup"][0]["inputs"]) == [name]
