"""`enginefleet build` in the simulated builder image, as `docker run` would start it."""

import json
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.image_builder import run_in
from e2e.images import product
from e2e.simulation import gpus, libraries

# The shell keeps what the command says and how it ends, which a failing `run_in` would not.
_RECORDED = '"$@" >/job/stdout 2>/job/stderr; echo $? >/job/status'


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def json(self) -> dict:
        assert self.stdout.startswith("{"), self.stderr
        return json.loads(self.stdout)


def build(job: Path, model: Path, *arguments: str, spec: dict | None = None, cards=None, image=None) -> Outcome:
    """The image sees `job` as /job."""
    job.mkdir(parents=True, exist_ok=True)
    gpus.Fixture((gpus.l4(),) if cards is None else tuple(cards)).write(job / "gpus.json")
    if spec is not None:
        manifest = {"apiVersion": "enginefleet.dev/v1alpha1", "kind": "InferenceModel", "metadata": {"name": "mine"}}
        (job / "model.yaml").write_text(json.dumps(manifest | {"spec": {"storageUri": "hf://a/b/c.onnx", **spec}}))
        arguments = (*arguments, "-f", "/job/model.yaml")
    volumes = {job: "/job", model.parent: "/models:ro", libraries.driver(libraries.for_images): "/driver:ro"}
    environment = {"LD_LIBRARY_PATH": "/driver", gpus.PATH_VARIABLE: "/job/gpus.json"}
    command = ("enginefleet", "build", f"/models/{model.name}", "--out", "/job/out", *arguments)
    run_in(image or product.builder_image(), volumes, environment, "sh", "-c", _RECORDED, "sh", *command)
    status, stdout, stderr = ((job / name).read_text() for name in ("status", "stdout", "stderr"))
    return Outcome(int(status), stdout, stderr, job / "out")
