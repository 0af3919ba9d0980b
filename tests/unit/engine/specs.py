"""Short ways to write what the engine's functions take."""

from pathlib import Path

from enginefleet.api.interface import Tensor
from enginefleet.api.revision import Revision
from enginefleet.api.spec.build import ShapeRange
from enginefleet.engine.task import Task


def tensor(name: str, *shape: int, datatype: str = "FP32") -> Tensor:
    return Tensor(name=name, datatype=datatype, shape=list(shape))


def span(smallest: list[int], largest: list[int], usual: list[int] | None = None) -> ShapeRange:
    return ShapeRange(min=smallest, opt=usual or largest, max=largest)


def task(source: Path, **parts: object) -> Task:
    runtime = {"tritonImage": "triton", "tensorrtVersion": "10.16.1.11"}
    revision = Revision(runtime_name="default", runtime=runtime, source_digest="none", **parts)
    return Task(model="model", revision=revision, source=source)
