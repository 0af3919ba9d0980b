"""Adapts the config.pbtxt of an ONNX model that gets no engine, so that ONNX Runtime's backend loads it."""

from enginefleet.api.spec.repository import ONNX_RUNTIME
from enginefleet.engine.model_repository.config.batching import move_batch_axis_into_dims
from enginefleet.engine.model_repository.config.pbtxt import Config, copy_of, invalid, is_stateful
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.triton.config import CONFIG_FILE


def onnx_runtime_config(graph: ModelGraph) -> Config:
    """Returns a copy of the configuration. It differs only if it was a plan's, or the graph's batch size is fixed."""
    config = copy_of(graph.model.config)
    if graph.fixed_batch and is_stateful(config):
        raise invalid(f"on ONNX Runtime, sequence_batching needs a dynamic first axis, which {graph.file} lacks")
    if graph.model.was_plan:
        _remove_tensorrt_settings(config, graph)
    if graph.fixed_batch:
        move_batch_axis_into_dims(config, graph.fixed_batch)
    return config


def _remove_tensorrt_settings(config: Config, graph: ModelGraph) -> None:
    """Turns a plan's configuration into its graph's. `files.py` gives each version's graph the default file name."""
    for name in ("platform", "runtime", "default_model_filename", "cc_model_filenames"):
        config.ClearField(name)
    config.backend = ONNX_RUNTIME
    for group in config.instance_group:
        group.ClearField("profile")
    for entry in (*config.input, *config.output):
        if entry.is_shape_tensor and config.max_batch_size:
            message = f"{CONFIG_FILE} has is_shape_tensor for {entry.name!r}, and only a plan takes that with batches"
            raise invalid(f"{message}: set max_batch_size to 0, and give each tensor its whole shape in dims")
        entry.is_shape_tensor = False
    # Unlike TensorRT's backend, this one wants the graph's own sizes for an output, and no -1 for a fixed size.
    for entries, tensors in ((config.input, graph.inputs), (config.output, graph.outputs)):
        shapes = {tensor.name: tensor.shape[bool(graph.is_batched) :] for tensor in tensors}
        for entry in (p for p in entries if not p.HasField("reshape") and len(shapes.get(p.name, ())) == len(p.dims)):
            entry.dims[:] = (
                [*map(max, entry.dims, shapes[entry.name])] if entries is config.input else shapes[entry.name]
            )
