"""KServe's objects, and what `enginefleet import` makes of them."""

from dataclasses import dataclass

import yaml
from click.testing import CliRunner

from enginefleet.cli.main import main

GPU = {"limits": {"nvidia.com/gpu": 1}}


@dataclass
class Outcome:
    manifest: dict | None
    said: str

    @property
    def spec(self):
        assert self.manifest, self.said
        return self.manifest["spec"]


def imported(*documents, options=()):
    """Whatever is printed must pass `validate`."""
    given = yaml.dump_all(documents, Dumper=yaml.CSafeDumper)
    result = CliRunner().invoke(main, ["import", "-", *options], input=given, catch_exceptions=False)
    if result.exit_code:
        assert not result.stdout
        return Outcome(None, result.stderr)
    assert CliRunner().invoke(main, ["validate", "-"], input=result.stdout).stdout.endswith(": valid\n")
    return Outcome(yaml.safe_load(result.stdout), result.stderr)


def kserve_object(kind, spec, version="v1alpha1", **metadata):
    metadata = {"name": "bert", "namespace": "search"} | metadata
    return {"apiVersion": f"serving.kserve.io/{version}", "kind": kind, "metadata": metadata, "spec": spec}


def service(predictor, spec=None, **metadata):
    return kserve_object("InferenceService", {"predictor": predictor, **(spec or {})}, "v1beta1", **metadata)


def llm_service(**spec):
    return kserve_object("LLMInferenceService", {"model": {"uri": "hf://team/chat"}} | spec)


def model(name="triton", /, **fields):
    return {"model": {"modelFormat": {"name": name}, "storageUri": "s3://ml/bert", "resources": GPU} | fields}


def from_secret(name, secret, key=None):
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key or name}}}
