"""Makes an agent's decisions about a model without a GPU, for `enginefleet prepare`."""

from pathlib import Path

import onnxruntime

from enginefleet.api.calibration import Recipe
from enginefleet.api.interface import DYNAMIC, Interface, Tensor
from enginefleet.api.model import ModelSpec
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import graph_inputs, read_graph
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.interface import describe_interface
from enginefleet.engine.onnx.prepare import analyse, decide, prepare
from enginefleet.engine.profiles.class_overrides import as_published, blamed_on_override, overridden_profiles
from enginefleet.engine.task import MODEL_FILE, BuildDecisions, Network
from enginefleet.engine.triton.batching import check_preferred_batches

_LOG_ONLY_FATAL = 4


def dry_run(
    source: Path, spec: ModelSpec, directory: Path, recipe: Recipe | None = None
) -> tuple[Interface, BuildDecisions]:
    """Prepares the model into `directory`, and returns the interface that its engine would have."""
    onnxruntime.set_default_logger_severity(_LOG_ONLY_FATAL)  # real errors are raised as exceptions anyway
    decisions = prepare(source, spec.build, directory, recipe=recipe)
    model = read_graph(directory / MODEL_FILE)
    inputs = graph_inputs(model)
    # Only TensorRT's parser knows the outputs' shapes. If rows are independent, each starts with the batch axis.
    network = Network(
        inputs=inputs, outputs=[Tensor(name=o.name, datatype="", shape=[DYNAMIC]) for o in model.graph.output]
    )
    sampler = Sampler(model, inputs, spec.validation.samples)
    reference = OnnxRuntimeSession(source) if spec.validation.compare_outputs else None
    rows_agree = (lambda: reference.treats_rows_apart(sampler, decisions.profiles[0])) if reference else None
    interface = describe_interface(network, decisions, spec.triton, rows_agree)
    check_preferred_batches(interface.max_batch_size, spec.triton)
    for index, options in overridden_profiles(spec):
        with blamed_on_override(index), analyse(source, options, directory) as analysis:
            as_published(describe_interface(network, decide(analysis, options), spec.triton, rows_agree), interface)
    return interface, decisions
