"""InferenceModel: the one object that a user writes."""

import re
from typing import Literal

from pydantic import Field

from enginefleet.api.accelerators import AcceleratorSelector
from enginefleet.api.build import Build, TritonOptions, Validation
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.names import REFETCH_ANNOTATION, RETRY_ANNOTATION, fingerprint, short_name
from enginefleet.api.pod import PodSettings
from enginefleet.api.schema import Resource, Rule, Schema

_URI_FORMS = "^(https?://[^/ ]+/.+|hf://[^/ ]+/[^/ ]+/.+|(s3|gs|pvc)://[^/ ]+/.+)$"  # the same in RE2 and in Python


class ModelFormat(Schema):
    name: Literal["onnx"] = "onnx"
    """The format of the file at `storageUri`."""


class Rollout(Schema):
    allow_downtime: bool = False
    """Whether the last pod may stop before its successor starts, when no GPU is spare."""
    progress_deadline_seconds: int = Field(600, ge=1)
    """How long new pods may fail before the last good revision is restored."""
    drain_seconds: int = Field(20, ge=3, le=3600)
    """How long a stopping pod keeps answering, while clients move to other pods."""


class Source(Schema):
    storage_uri: str = Field(max_length=4096)
    """The ONNX file: `https://`, `http://`, `hf://OWNER/REPO[@REVISION]/PATH`, `s3://BUCKET/KEY`,
    `gs://BUCKET/OBJECT` or `pvc://CLAIM/PATH`. External data is fetched from beside it."""
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    """The checksum that the ONNX file must have."""
    secret_name: str | None = None
    """A Secret in the model's namespace with credentials, a proxy or a CA for the download."""


class ModelSpec(PodSettings, Source):
    model_format: ModelFormat = ModelFormat()
    """The model's format."""
    runtime: str = "default"
    """One of the chart's `runtimes`: a Triton image and its TensorRT."""
    replicas: int = Field(1, ge=0, le=10000)
    """Triton pods, each on one GPU."""
    suspend: bool = False
    """Holds back every change but `replicas`. What serves keeps serving."""
    build: Build = Build()
    """How engines are compiled."""
    validation: Validation = Validation()
    """What an engine must pass on a node before it serves there."""
    triton: TritonOptions = TritonOptions()
    """Triton's model configuration. A change here compiles nothing."""
    accelerator_selector: AcceleratorSelector = AcceleratorSelector()
    """Which GPUs to use."""
    rollout: Rollout = Rollout()
    """How pods are replaced."""

    rules = (
        Rule(
            "must name a file as https://HOST/PATH, http://HOST/PATH, hf://OWNER/REPO/PATH,"
            " s3://BUCKET/KEY, gs://BUCKET/OBJECT or pvc://CLAIM/PATH",
            f"self.storageUri.matches('{_URI_FORMS}')",
            lambda spec: bool(re.fullmatch(_URI_FORMS, spec.storage_uri)),
            field="storageUri",
        ),
    )

    def pod_settings(self) -> PodSettings:
        return PodSettings(**{name: getattr(self, name) for name in PodSettings.model_fields})


class InferenceModel(Resource):
    """A model to compile for each kind of GPU and serve behind one Service."""

    spec: ModelSpec
    status: ModelStatus = ModelStatus()

    @property
    def short_name(self) -> str:
        """The name of the model's Deployment and Service."""
        return short_name(self.name)

    @property
    def retry_token(self) -> str:
        return self.metadata.annotations.get(RETRY_ANNOTATION, "")

    @property
    def source_request(self) -> str:
        """Changes exactly when the source must be resolved again."""
        refetch = self.metadata.annotations.get(REFETCH_ANNOTATION, "")
        return fingerprint([self.spec.storage_uri, (self.spec.sha256 or "").lower(), refetch])

    @property
    def transfer_token(self) -> str:
        """Opens this model's files on agents and source pods. Only who can read the model can derive it."""
        return fingerprint(["transfer", self.metadata.uid], 32)
