"""Edit a config.pbtxt so that Triton runs each request alone, and clients send what they did before. Pure."""

from collections.abc import Mapping

from enginefleet.api.interface import DYNAMIC
from enginefleet.engine.model_repository.config.pbtxt import Config, copy_of, is_ragged, is_stateful


def disable_batching(config: Config) -> None:
    """For a configuration that has a batch axis, and states both inputs and outputs."""
    if is_stateful(config):
        _one_step_at_a_time(config)
    elif is_ragged(config):
        # It needs its batch axis. ONNX Runtime's backend adds no batcher to a whole configuration.
        config.ClearField("dynamic_batching")
    else:
        move_batch_axis_into_dims(config)


def _one_step_at_a_time(config: Config) -> None:
    """States and controls keep their batch axis.

    The direct strategy would be left with one sequence for each instance. The other keeps as many open as before,
    and a graph cannot tell them apart, since it holds no state itself.
    """
    batcher = config.sequence_batching
    sequences = batcher.oldest.max_candidate_sequences or config.max_batch_size
    batcher.ClearField("oldest")
    batcher.oldest.max_candidate_sequences, config.max_batch_size = sequences, 1
    for warmup in config.model_warmup:
        warmup.batch_size = 1


def move_batch_axis_into_dims(config: Config, rows: int = DYNAMIC) -> None:
    """Triton's backends may add a batcher to any model that has a batch axis. `rows` is the graph's first axis."""
    config.max_batch_size = 0
    config.ClearField("dynamic_batching")
    for port in config.input:
        port.ClearField("format")  # Triton allows one only with three dims
    for port in (port for port in (*config.input, *config.output) if port.dims):
        port.dims.insert(0, rows)
        if port.HasField("reshape"):
            port.reshape.shape.insert(0, rows)
    if rows > 1:  # a warm-up describes one row
        config.ClearField("model_warmup")
    for warmup in config.model_warmup:
        for given in warmup.inputs.values():
            given.dims.insert(0, 1)
        warmup.batch_size = 1


def narrowed_ensembles(configs: Mapping[str, Config], edited: Mapping[str, Config]) -> dict[str, Config]:
    """Triton refuses an ensemble with a larger batch than a step's. A sequence's requests have one row anyway."""

    def calls_narrowed(name: str) -> bool:
        if name in edited:
            return is_stateful(edited[name]) and edited[name].max_batch_size == 1
        steps = configs[name].ensemble_scheduling.step
        return configs[name].max_batch_size > 1 and any(calls_narrowed(step.model_name) for step in steps)

    narrowed = {
        name: copy_of(config) for name, config in configs.items() if name not in edited and calls_narrowed(name)
    }
    for config in narrowed.values():
        config.max_batch_size = 1
    return narrowed
