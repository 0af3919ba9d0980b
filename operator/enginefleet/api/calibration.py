"""How a model is quantized. It is worked out once, on one node's CPU, and every build of the model follows it."""

from pydantic import Field

from enginefleet.api.problem import Problem
from enginefleet.api.schema import Schema

MAX_LAYERS = 1024


class Loss(Schema):
    """How far answers are from the float model's, on samples that calibration did not see."""

    relative_error: float
    """The largest relative L2 error of any output."""
    cosine: float | None = None
    """The lowest of the outputs' mean cosines."""
    top_class_agreement: float | None = None
    """The share of answers with the float model's top class. It is absent if no output holds class scores."""

    def __str__(self) -> str:
        figures = {
            "relative error": self.relative_error,
            "cosine": self.cosine,
            "top class agreement": self.top_class_agreement,
        }
        return ", ".join(f"{name} {value:g}" for name, value in figures.items() if value is not None)


class Recipe(Schema):
    """How to quantize a model to one precision."""

    ranges: list[float] = Field([], max_length=MAX_LAYERS)
    """For each layer with weights, in execution order, the range of its input. A layer with 0 stays in FP16."""
    loss: Loss | None = None
    """The loss with these ranges, on the CPU."""
    problem: Problem | None = None
    """Why the precision cannot be used."""


class Calibration(Schema):
    """A model's recipes."""

    key: str
    """A hash of the weights, the samples, `validation` and the options that shape the graph."""
    recipes: dict[str, Recipe]
    """The recipe for `int8`, for `fp8`, or for both."""


class CalibrationReport(Schema):
    """The state of a calibration that a node was told to run."""

    id: str
    """The assignment's `calibrate`."""
    is_running: bool = False
    """Whether the node is working on it."""
    message: str | None = None
    """What it does or waits for, until it has ended."""
    calibration: Calibration | None = None
    """The result, once it has ended."""
