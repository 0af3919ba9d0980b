"""Turn a plan's config.pbtxt, or one with a fixed batch, into one that ONNX Runtime's backend loads. Pure."""

from enginefleet.api.spec.repository import ONNX_RUNTIME
from enginefleet.engine.model_repository.config.batching import move_batch_axis_into_dims
from enginefleet.engine.model_repository.config.pbtxt import Config, copy_of, invalid, is_stateful
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.triton.config import CONFIG_FILE


def onnx_runtime_config(graph: ModelGraph) -> Config:
    config = copy_of(graph.model.config)
    if graph.fixed_batch and is_stateful(config):
        raise invalid(f"on ONNX Runtime, sequence_batching needs a dynamic first axis, which {graph.file} lacks")
    if graph.model.was_plan:
        _leave_tensorrt(config, graph)
    if graph.fixed_batch:
        move_batch_axis_into_dims(config, graph.fixed_batch)
    return config


def _leave_tensorrt(config: Config, graph: ModelGraph) -> None:
    """`placing.py` gives each version's graph the usual name."""
    for name in ("platform", "runtime", "default_model_filename", "cc_model_filenames"):
        config.ClearField(name)
    config.backend = ONNX_RUNTIME
    for group in config.instance_group:
        group.ClearField("profile")
    for port in (*config.input, *config.output):
        if port.is_shape_tensor and config.max_batch_size:
            message = f"{CONFIG_FILE} has is_shape_tensor for {port.name!r}, and only a plan takes that with batches"
            raise invalid(f"{message}: set max_batch_size to 0, and give each tensor its whole shape in dims")
        port.is_shape_tensor = False
    # Unlike TensorRT's backend, this one wants the graph's own sizes for an output, and no -1 for a fixed size.
    for ports, tensors in ((config.input, graph.inputs), (config.output, graph.outputs)):
        shapes = {tensor.name: tensor.shape[bool(graph.is_batched) :] for tensor in tensors}
        for port in (p for p in ports if not p.HasField("reshape") and len(shapes.get(p.name, ())) == len(p.dims)):
            port.dims[:] = [*map(max, port.dims, shapes[port.name])] if ports is config.input else shapes[port.name]
