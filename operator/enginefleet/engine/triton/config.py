"""Generates the config.pbtxt of a TensorRT plan. It uses Triton's own protobuf, so no name can inject a field."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from enginefleet.api.interface import Interface, Tensor
from enginefleet.api.spec.build import TritonOptions
from enginefleet.engine.arrays import Shapes

CONFIG_FILE = "config.pbtxt"


def render_config(name: str, interface: Interface, options: TritonOptions, by_profile: Mapping[int, Shapes]) -> str:
    """Returns a complete config.pbtxt. `by_profile` has shapes for which Triton selects each profile, for warm-up."""
    batched = interface.max_batch_size > 0
    profiles = interface.accepted_shapes
    config = model_config_pb2.ModelConfig(
        name=name,
        backend="tensorrt",
        max_batch_size=interface.max_batch_size,
        input=[_described(tensor, batched) for tensor in interface.inputs],
        output=[_described(tensor, batched) for tensor in interface.outputs],
        # Triton loads only profile 0 by default. The default kind puts instances on the one visible GPU.
        instance_group=[{"count": options.instance_count, "profile": [str(i) for i in range(len(profiles))]}],
    )
    batcher = options.dynamic_batching
    if interface.joining and interface.joining.enabled:
        config.dynamic_batching.SetInParent()
        config.dynamic_batching.preferred_batch_size.extend(batcher.preferred_batch_sizes)
        config.dynamic_batching.max_queue_delay_microseconds = batcher.max_queue_delay_microseconds
    if options.cuda_graphs:
        config.optimization.cuda.graphs = True
    if options.warmup:
        for index, shapes in by_profile.items():
            # The backend rotates warm-up runs over the instances loaded so far, so the last warm-up reaches all.
            request = _warmup(interface.inputs, shapes, batched)
            config.model_warmup.add(name=f"profile {index}", count=options.instance_count, **request)
    return config_text(config)


def config_text(config: Any) -> str:
    """Returns a `ModelConfig` as the text of a config.pbtxt."""
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)


def _described(tensor: Tensor, batched: bool) -> dict[str, Any]:
    described = {"name": tensor.name, "data_type": f"TYPE_{tensor.datatype}"}
    dims = tensor.shape[1:] if batched else tensor.shape
    # Triton refuses empty dims, so a [batch] tensor is sent as [batch, 1].
    return described | ({"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}})


def _warmup(inputs: list[Tensor], shapes: Shapes, batched: bool) -> dict[str, Any]:
    return {
        "batch_size": shapes[inputs[0].name][0] if batched else 1,
        "inputs": {
            tensor.name: {
                "data_type": f"TYPE_{tensor.datatype}",
                "dims": (shapes[tensor.name][1:] or [1]) if batched else shapes[tensor.name],
                "zero_data": True,  # random integers would be invalid token ids
            }
            for tensor in inputs
        },
    }
