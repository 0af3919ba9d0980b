"""The work with no operator, in a pod of the builder image. Arguments: REVISION URI STEP..."""

import sys
from pathlib import Path

from enginefleet.api.revision import Revision
from enginefleet.engine.task import ENGINE_DIRECTORY, VERIFIED_FILE, Task, VerificationResult

WORK = Path("/work")


def fetch(task: Task, uri: str) -> None:
    from enginefleet.api.source.fetch import FetchRequest
    from enginefleet.source.fetch import fetch

    fetch(FetchRequest(uri=uri, directory=str(task.source)))


def build(task: Task, _: str) -> None:
    from enginefleet.engine.onnx.build import build

    build(task, WORK)


def verify(task: Task, _: str) -> None:
    from enginefleet.engine.onnx.verify import verify

    verify(task, WORK)


def serve(task: Task, _: str) -> None:
    import numpy as np

    from enginefleet.engine.triton.server import ServedModel, serve

    verified = VerificationResult.model_validate_json((WORK / VERIFIED_FILE).read_bytes())
    with serve(verified.repository, task, WORK / "serving") as client:
        request = {tensor.name: np.ones((1, 8), np.int64) for tensor in verified.interface.inputs}
        ServedModel(client, task.model, verified.interface).infer(request)


def place(task: Task, _: str) -> None:
    """Where a stock Triton looks for the plan."""
    (WORK / ENGINE_DIRECTORY).rename(WORK / task.model / "1")


if __name__ == "__main__":
    revision, uri, *steps = sys.argv[1:]
    task = Task(
        model="minilm",
        revision=Revision.model_validate_json(revision),
        source=WORK / "source",
        engine=WORK / ENGINE_DIRECTORY,
    )
    for step in steps:
        {"fetch": fetch, "build": build, "verify": verify, "serve": serve, "place": place}[step](task, uri)
