"""What a script would do in one process, with no operator. It runs in a pod of the builder image.

`serve REVISION URI` prints the seconds from nothing to a first answer. `build REVISION URI` stops at the plan.
"""

import sys
import time
from pathlib import Path

started = time.monotonic()

from enginefleet.api.fetch import FetchRequest  # noqa: E402
from enginefleet.api.revision import Revision  # noqa: E402
from enginefleet.engine.build import build  # noqa: E402
from enginefleet.engine.task import ENGINE_DIRECTORY, VERIFIED_FILE, Task, Verified  # noqa: E402
from enginefleet.source.fetch import fetch  # noqa: E402


def verify_and_serve(task: Task, work: Path) -> None:
    import numpy as np

    from enginefleet.engine.triton_server import ServedModel, serve
    from enginefleet.engine.verify import verify

    verify(task, work)
    verified = Verified.model_validate_json((work / VERIFIED_FILE).read_bytes())
    with serve(verified.repository, task, work / "serving") as client:
        request = {tensor.name: np.ones((1, 8), np.int64) for tensor in verified.interface.inputs}
        ServedModel(client, task.model, verified.interface).infer(request)
        print(f"seconds {time.monotonic() - started}")


if __name__ == "__main__":
    mode, revision, uri = sys.argv[1:]
    work = Path("/work")
    fetch(FetchRequest(uri=uri, directory="/work/source"))
    task = Task(model="minilm", revision=Revision.model_validate_json(revision), source=Path("/work/source"))
    build(task, work)
    if mode == "serve":
        verify_and_serve(task.replace(engine=work / ENGINE_DIRECTORY), work)
    else:
        (work / ENGINE_DIRECTORY).rename(work / "minilm/1")
