"""Describes an engine's interface to clients, from the decisions that were stored with it."""

from collections.abc import Callable
from pathlib import Path

from enginefleet.api.interface import LONGEST_REASON, BatchingStatus, Interface
from enginefleet.api.spec.build import TritonOptions
from enginefleet.engine.onnx.prepare import analyse, decide
from enginefleet.engine.task import DECISIONS_FILE, BuildDecisions, Network, Task
from enginefleet.engine.triton.batching import dynamic_batching_status, largest_batch


def stored_decisions(task: Task) -> BuildDecisions:
    assert task.engine is not None
    return BuildDecisions.model_validate_json((task.engine / DECISIONS_FILE).read_bytes())


def published_decisions(task: Task, scratch: Path) -> BuildDecisions | None:
    """Returns the decisions of the GPU classes without an override, or None if this class has their profiles."""
    if task.published is None:
        return None
    with analyse(task.graph, task.published, scratch) as analysis:
        return decide(analysis, task.published)


def describe_interface(
    network: Network, decisions: BuildDecisions, options: TritonOptions, rows_agree: Callable[[], bool] | None
) -> Interface:
    """Returns the engine's tensors, accepted shapes and dynamic batching status.

    `rows_agree` tests on the original graph that rows are independent. It is None if outputs are not compared.
    """
    batch, reason = largest_batch([*network.inputs, *network.outputs], decisions.profiles), decisions.why_rows_mix
    if batch and not reason and rows_agree and not rows_agree():
        reason = "on samples, a row's answer depends on the other rows"
    interface = Interface(
        inputs=network.inputs,
        outputs=network.outputs,
        max_batch_size=0 if reason else batch,
        accepted_shapes=decisions.profiles,
        derived_inputs=decisions.derived_inputs or None,
    )
    batching = (
        BatchingStatus(enabled=False, reason=reason[:LONGEST_REASON])
        if reason
        else dynamic_batching_status(interface, options)
    )
    return interface.replace(joining=batching)
