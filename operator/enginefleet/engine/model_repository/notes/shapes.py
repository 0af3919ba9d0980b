"""Warns of changes in the batches and shapes that an ONNX model accepts."""

from collections.abc import Iterator, Sequence

from enginefleet.api.interface import DYNAMIC
from enginefleet.engine.model_repository.config.pbtxt import is_stateful
from enginefleet.engine.model_repository.report import Note
from enginefleet.engine.model_repository.served.engine_config import unfit_warmups
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.profiles.from_spec import ResolvedProfile


def batch_notes(graph: ModelGraph, why_rows_mix: str | None, *, for_engine: bool) -> Iterator[Note]:
    """Yields a warning for each field that is affected if batching has to be turned off."""
    config = graph.model.config
    if graph.fixed_batch and for_engine and graph.fixed_batch == 1:
        return
    could_batch = graph.is_batched is None and graph.has_dynamic_first_axis
    if graph.fixed_batch:
        why = f"the graph's first axis is fixed, so it moves into dims, and each request has {graph.fixed_batch} rows"
    elif why_rows_mix and (graph.is_batched or could_batch):
        why = f"each request runs alone, since {why_rows_mix}"
    else:
        return
    yield Note(config.WhichOneof("scheduling_choice") or "max_batch_size", why)
    if not is_stateful(config):
        yield from (Note("input.format", why) for entry in config.input if entry.format)
        yield from (Note("model_warmup", why) for _ in config.model_warmup)


def profile_notes(graph: ModelGraph, profiles: Sequence[ResolvedProfile], derived: Sequence[str]) -> Iterator[Note]:
    """Yields warnings about shapes: ONNX Runtime takes any size on a dynamic axis, but an engine only its profiles'."""
    shapes = {tensor.name: tensor.shape for tensor in graph.inputs} | graph.fixed_shapes
    for name in (name for name in derived if DYNAMIC in shapes[name][graph.model.config.max_batch_size > 0 :]):
        ranges = " or ".join(f"{profile[name].min} to {profile[name].max}" for profile in profiles)
        yield Note(f"input {name!r}", f"the engine takes only {ranges}, unless `profiles` in spec.models says more")
    for warmup in unfit_warmups(graph.model.config, bool(graph.is_batched), profiles):
        yield Note(f"model_warmup {warmup.name!r}", "this is left out, since its shapes fit no profile of the engine")
