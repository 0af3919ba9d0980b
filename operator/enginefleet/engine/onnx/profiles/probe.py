"""Whether the original graph runs on inputs of given shapes."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from enginefleet.api.interface import Tensor
from enginefleet.diagnosis import Failure
from enginefleet.engine.onnx.inputs.sampler import Sampler

if TYPE_CHECKING:
    pass


class ShapeProbe:
    def __init__(self, path: Path, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> None:
        self._path, self._sampler = path, Sampler(model, inputs, [])
        self._faults: dict[str, str | None] = {}

    @cached_property
    def _reference(self) -> "Reference | None":
        try:
            from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession

            return OnnxRuntimeSession(self._path)
        except (ImportError, Failure):  # `validate` does without ONNX Runtime, and so does a graph with plugins
            return None

    @property
    def is_possible(self) -> bool:
        return self._reference is not None

    def fault(self, shapes: Mapping[str, Sequence[int]], *, any_values: bool) -> str | None:
        """ONNX Runtime's complaint. With `any_values`, ones or zeros may stand in for seeded values that fail."""
        if (key := repr((shapes, any_values))) not in self._faults:
            self._faults[key] = self._run(shapes, (1, 0) if any_values else ())
        return self._faults[key]

    def _run(self, shapes: Mapping[str, Sequence[int]], fills: Sequence[int]) -> str | None:
        assert self._reference
        seeded, faults = self._sampler.generated_at(shapes), []
        for fill in (None, *fills):
            try:
                self._reference.run({n: a if fill is None else np.full_like(a, fill) for n, a in seeded.items()})
            except Failure as failure:
                faults.append(" ".join(str(failure.__cause__ or failure.message).split()))
            else:
                return None
        # A lack of memory is this machine's, and must not give it a profile of its own.
        return None if re.search("bad_alloc|Failed to allocate", faults[0]) else faults[0]
