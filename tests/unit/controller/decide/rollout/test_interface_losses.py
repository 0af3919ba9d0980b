"""Which changes take something from a model's clients, and which do not."""

import pytest

from enginefleet.api.interface import Interface
from enginefleet.api.revision import Revision
from enginefleet.api.spec.build import EngineOptions
from enginefleet.controller.decide.rollout.interface_losses import interface_losses
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.formats import FORMATS
from tests.unit.controller.decide.placement.test_language_models import EIGHT_B, LLM_RUNTIME
from tests.unit.engine.model_repository.repositories import ports, saved

X = {"name": "x", "datatype": "FP32", "shape": [-1, 4]}
Y = X | {"name": "y"}


def interface(inputs=(X,), outputs=(Y,), batches=((1, 8),)):
    dynamic = [tensor["name"] for tensor in inputs if -1 in tensor["shape"]]
    profiles = [{name: {"min": [a, 4], "opt": [a, 4], "max": [b, 4]} for name in dynamic} for a, b in batches]
    return Interface(inputs=inputs, outputs=outputs, accepted_shapes=profiles)


@pytest.mark.parametrize(
    ("after", "lost"),
    [
        (interface(inputs=[X | {"name": "z"}]), ["the input x is gone", "the input z is now required"]),
        (interface(inputs=[X | {"datatype": "FP16"}]), ["the input x is now FP16, not FP32"]),
        (interface(outputs=[]), ["the output y is gone"]),
        (interface(outputs=[Y | {"shape": [-1, 5]}]), ["the output y now has the shape [-1, 5], not [-1, 4]"]),
        (interface(batches=[(1, 4)]), ["the input x no longer takes the shape [8, 4]"]),
        (interface(batches=[(2, 8)]), ["the input x no longer takes the shape [1, 4]"]),
        (interface(batches=[(1, 2), (6, 8)]), ["the input x no longer takes the shape [3, 4]"]),
        (interface(inputs=[X | {"shape": [1, 4]}]), ["the input x no longer takes the shape [8, 4]"]),
        (interface(batches=[(1, 2), (3, 16)]), []),
        (interface(inputs=[X, X | {"name": "z", "optional": True}], outputs=[Y, Y | {"name": "more"}]), []),
    ],
)
def test_what_clients_lose(after, lost):
    assert list(interface_losses(interface(), after)) == lost


def text_model(*boxes):
    profiles = [{"x": {"min": low, "opt": low, "max": high}} for low, high in boxes]
    return Interface(inputs=[X | {"shape": [-1, -1]}], outputs=[], accepted_shapes=profiles)


def test_a_shape_that_split_profiles_leave_out_is_a_loss():
    whole, short = text_model(([1, 1], [8, 512])), ([1, 1], [8, 128])
    assert list(interface_losses(whole, text_model(short, ([1, 129], [8, 512])))) == []
    assert list(interface_losses(whole, text_model(short, ([4, 129], [8, 512])))) == [
        "the input x no longer takes the shape [1, 512]"
    ]


def test_a_tensor_of_one_axis_is_sent_in_another_shape_once_triton_stops_batching():
    profile = {"x": {"min": [1], "opt": [1], "max": [8]}}
    alone = Interface(inputs=[X | {"shape": [-1]}], outputs=[Y | {"shape": [-1]}], accepted_shapes=[profile])
    assert list(interface_losses(alone.replace(max_batch_size=8), alone)) == [
        "the output y now has the shape [-1], not [-1, 1]",
        "the input x no longer takes the shape [8, 1]",
    ]
    assert list(interface_losses(interface().replace(max_batch_size=8), interface())) == []


def repository_model(name="m", **fields):
    return {
        "name": name,
        "backend": "python",
        "versions": [1],
        "inputs": [X],
        "outputs": [Y],
        "maxBatchSize": 8,
    } | fields


def repository(*models):
    return Interface(inputs=[], outputs=[], models=models)


@pytest.mark.parametrize(
    ("after", "lost"),
    [
        (repository(repository_model("renamed")), ["the model m is gone"]),
        (repository(repository_model(versions=[2])), ["version 1 of m is gone"]),
        (repository(repository_model(maxBatchSize=4)), ["in m, the input x no longer takes the shape [8, 4]"]),
        (
            repository(repository_model(inputs=[X | {"shape": [-1, 5]}])),
            ["in m, the input x no longer takes the shape [8, 4]"],
        ),
        (
            repository(repository_model(inputs=[X | {"shape": [-1, 4, 1]}])),
            ["in m, the input x no longer takes the shape [8, 4]"],
        ),
        (repository(repository_model(inputs=[X, X | {"name": "z"}])), ["in m, the input z is now required"]),
        (
            repository(repository_model(sequenceIdleSeconds=1)),
            ["in m, requests must now belong to a sequence", "in m, the input x no longer takes the shape [8, 4]"],
        ),
        (
            repository(repository_model(decoupled=True)),
            ["in m, requests must now be streamed, since the model is decoupled"],
        ),
        (Interface(inputs=[], outputs=[], protocol="openai"), ["the protocol is now openai, not triton"]),
        (repository(repository_model(versions=[1, 2], maxBatchSize=0), repository_model("added")), []),
        (repository(repository_model(inputs=[X | {"shape": [-1, -1]}], backend="onnxruntime")), []),
        (interface(), []),
    ],
)
def test_what_the_clients_of_a_repository_lose(after, lost):
    assert list(interface_losses(repository(repository_model()), after, "m")) == lost


def test_the_losses_of_an_edited_config_pbtxt(tmp_path):
    def surveyed(directory, config):
        root = saved(
            tmp_path / directory, {"all/config.pbtxt": None, "before/config.pbtxt": f'backend: "python" {config}'}
        )
        return repository(*read_repository(root).interfaces().values())

    before = surveyed("before", f"max_batch_size: 8 {ports()}")
    after = surveyed("after", f"max_batch_size: 2 model_transaction_policy {{ decoupled: true }} {ports()}")
    assert list(interface_losses(before, after)) == [
        "in before, requests must now be streamed, since the model is decoupled",
        "in before, the input x no longer takes the shape [8, 4]",
    ]


def test_an_engine_has_limits_where_another_backend_had_none():
    unlimited = repository(repository_model(inputs=[X | {"shape": [-1, -1]}], outputs=[]))
    assert list(interface_losses(unlimited, text_model(([1, 1], [8, 512])), "m")) == [
        "in m, the input x no longer takes the shape [8, -1]"
    ]


def test_one_file_that_becomes_a_repository_keeps_its_clients_only_under_its_own_name():
    assert list(interface_losses(interface(), repository(repository_model("m")), "m")) == []
    assert list(interface_losses(interface(), repository(repository_model("other")), "m")) == ["the model m is gone"]


def language_model(checkpoint=EIGHT_B, **llm):
    engine = EngineOptions(llm=llm)
    return Revision(runtime_name="llm", runtime=LLM_RUNTIME, source_digest="", checkpoint=checkpoint, engine=engine)


@pytest.mark.parametrize(
    ("after", "lost"),
    [
        (language_model(maxInputLen=1000), ["maxInputLen is now 1000 tokens, not 1024"]),
        (language_model(maxInputLen=1024, maxSeqLen=2048), ["maxSeqLen is now 2048 tokens, not 8192"]),
        (language_model(maxInputLen=1024, maxNumTokens=2048), ["maxNumTokens is now 2048 tokens, not 8192"]),
        (
            language_model(EIGHT_B.replace(context_length=4096), maxInputLen=1024),
            ["maxSeqLen is now 4096 tokens, not 8192"],
        ),
        (language_model(maxInputLen=4096, maxBatchSize=1, dtype="float16"), []),
    ],
)
def test_what_the_clients_of_a_language_model_lose(after, lost):
    assert FORMATS["tensorrt-llm"].lost_limits(language_model(maxInputLen=1024), after) == lost
