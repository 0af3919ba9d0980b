"""Tests whether the original graph runs on ONNX Runtime with inputs of given shapes."""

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
    from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession


class ShapeProbe:
    """Runs the graph on generated inputs, and remembers the result for each set of shapes."""

    def __init__(self, path: Path, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> None:
        self._path, self._sampler = path, Sampler(model, inputs, [])
        self._errors: dict[str, str | None] = {}

    @cached_property
    def _session(self) -> "OnnxRuntimeSession | None":
        try:
            from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession

            return OnnxRuntimeSession(self._path)
        except (ImportError, Failure):  # `validate` may lack ONNX Runtime, which also cannot load plugins
            return None

    @property
    def is_available(self) -> bool:
        """Whether ONNX Runtime is installed and can load the graph."""
        return self._session is not None

    def error(self, shapes: Mapping[str, Sequence[int]], *, any_values: bool) -> str | None:
        """Returns ONNX Runtime's error at these shapes, or None if the graph runs.

        With `any_values`, all ones and all zeros are tried if the generated values fail.
        """
        if (key := repr((shapes, any_values))) not in self._errors:
            self._errors[key] = self._run(shapes, (1, 0) if any_values else ())
        return self._errors[key]

    def _run(self, shapes: Mapping[str, Sequence[int]], fills: Sequence[int]) -> str | None:
        assert self._session
        generated, errors = self._sampler.generated_at(shapes), []
        for fill in (None, *fills):
            try:
                self._session.run({n: a if fill is None else np.full_like(a, fill) for n, a in generated.items()})
            except Failure as failure:
                errors.append(" ".join(str(failure.__cause__ or failure.message).split()))
            else:
                return None
        # Running out of memory says nothing about the graph, and must not give this node another profile.
        return None if re.search("bad_alloc|Failed to allocate", errors[0]) else errors[0]
