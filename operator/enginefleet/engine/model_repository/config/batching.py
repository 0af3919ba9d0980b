"""Edits a config.pbtxt so that Triton runs each request alone, while clients keep sending the same shapes."""

from collections.abc import Mapping

from enginefleet.api.interface import DYNAMIC
from enginefleet.engine.model_repository.config.pbtxt import Config, copy_of, is_ragged, is_stateful


def disable_batching(config: Config) -> None:
    """Edits a configuration that has a batch axis, and that lists both its inputs and its outputs."""
    if is_stateful(config):
        _one_step_at_a_time(config)
    elif is_ragged(config):
        # A ragged model needs its batch axis. ONNX Runtime's backend adds no batcher to a complete configuration.
        config.ClearField("dynamic_batching")
    else:
        move_batch_axis_into_dims(config)


def _one_step_at_a_time(config: Config) -> None:
    """Limits a sequence model to a batch of one, since its states and controls must keep their batch axis.

    The `direct` strategy would then hold only one sequence for each instance, so `oldest` replaces it and keeps as many
    open as before. An ONNX graph cannot tell the two apart, since it holds no state itself.
    """
    batcher = config.sequence_batching
    sequences = batcher.oldest.max_candidate_sequences or config.max_batch_size
    batcher.ClearField("oldest")
    batcher.oldest.max_candidate_sequences, config.max_batch_size = sequences, 1
    for warmup in config.model_warmup:
        warmup.batch_size = 1


def move_batch_axis_into_dims(config: Config, rows: int = DYNAMIC) -> None:
    """Sets `max_batch_size` to 0, and prepends `rows` to the dims.

    Removing `dynamic_batching` is not enough, since a backend may add it to any model that has a batch axis.
    """
    config.max_batch_size = 0
    config.ClearField("dynamic_batching")
    for entry in config.input:
        entry.ClearField("format")  # Triton allows one only with three dims
    for entry in (entry for entry in (*config.input, *config.output) if entry.dims):
        entry.dims.insert(0, rows)
        if entry.HasField("reshape"):
            entry.reshape.shape.insert(0, rows)
    if rows > 1:  # a warm-up describes one row
        config.ClearField("model_warmup")
    for warmup in config.model_warmup:
        for warmup_input in warmup.inputs.values():
            warmup_input.dims.insert(0, 1)
        warmup.batch_size = 1


def narrowed_ensembles(configs: Mapping[str, Config], edited: Mapping[str, Config]) -> dict[str, Config]:
    """Returns the ensembles that call a sequence model which was limited to a batch of one, with the same limit.

    Triton refuses an ensemble with a larger batch than one of its steps. A sequence's requests have one row anyway.
    """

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
