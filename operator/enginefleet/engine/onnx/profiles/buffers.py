"""Estimates the GPU memory that a model instance needs for its inputs and outputs."""

import math
from collections.abc import Sequence
from pathlib import Path

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.engine.onnx.graph.loading import read_graph
from enginefleet.engine.onnx.shapes.inference import infer_shapes, infer_types
from enginefleet.engine.onnx.shapes.symbolic import Formula, Size
from enginefleet.engine.profiles.from_spec import ResolvedProfile


def buffer_bytes(
    graph: Path, inputs: Sequence[Tensor], outputs: Sequence[Tensor], profiles: Sequence[ResolvedProfile]
) -> int:
    """Returns the bytes that an instance allocates on loading: each input and output at its largest in any profile.

    An axis whose size depends on tensor values counts as 1. Triton grows such an output on demand, which verification
    measures.
    """
    model = read_graph(graph)
    types = infer_types(model)
    by_profile = [infer_shapes(model, types, {name: tuple(r.max) for name, r in p.items()}).shapes for p in profiles]

    def values(tensor: Tensor, inferred: Sequence[Size] | None) -> int:
        if inferred is None or len(inferred) != len(tensor.shape):
            inferred = [1] * len(tensor.shape)
        sizes = (found if size == DYNAMIC else size for size, found in zip(tensor.shape, inferred, strict=True))
        return math.prod(1 if isinstance(size, Formula) else int(size) for size in sizes)

    return sum(
        max(values(tensor, shapes.get(tensor.name)) for shapes in by_profile) * _item_bytes(tensor)
        for tensor in (*inputs, *outputs)
    )


def _item_bytes(tensor: Tensor) -> int:
    return int("".join(filter(str.isdecimal, tensor.datatype)) or 8) // 8
