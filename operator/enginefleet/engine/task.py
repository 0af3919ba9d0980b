"""What the agent and its unprivileged child processes tell each other."""

from pathlib import Path

from enginefleet.api.network import Interface, Measurements, Tensor
from enginefleet.api.revision import Revision
from enginefleet.api.schema import Schema

MODEL_FILE = "model.onnx"
PLAN_FILE = "model.plan"
NETWORK_FILE = "network.json"
TIMING_CACHE_FILE = "timing.cache"
VERIFIED_FILE = "verified.json"
PROGRESS_PREFIX = "progress: "


class Task(Schema):
    """Read from standard input. The child writes its results into its working directory."""

    model: str
    revision: Revision
    source: Path
    engine: Path | None = None
    """The directory of the plan to verify."""


class Network(Schema):
    """A plan's inputs and outputs, as TensorRT parsed them."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    build_seconds: float


class Verified(Schema):
    config: str
    interface: Interface
    measurements: Measurements


def report_progress(fraction: float, phase: str) -> None:
    print(f"{PROGRESS_PREFIX}{int(fraction * 100)} {phase}", flush=True)


def parse_progress(line: str) -> tuple[int, str] | None:
    percent, _, phase = line.removeprefix(PROGRESS_PREFIX).partition(" ")
    return (int(percent), phase.strip()) if line.startswith(PROGRESS_PREFIX) and percent.isdecimal() else None
