"""InferenceModel: the one object that a user writes."""

from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.model_status import ModelStatus
from enginefleet.api.names import REBUILD_ANNOTATION, REFETCH_ANNOTATION, RETRY_ANNOTATION, fingerprint, short_name
from enginefleet.api.protocols import ProtocolName
from enginefleet.api.schema import Resource, Schema
from enginefleet.api.spec.accelerators import AcceleratorSelector
from enginefleet.api.spec.access import Access
from enginefleet.api.spec.build import Build, TritonOptions, Validation
from enginefleet.api.spec.format_rules import FORMAT_RULES
from enginefleet.api.spec.overrides import ClassOverrides
from enginefleet.api.spec.pod import PodSettings, Resources
from enginefleet.api.spec.repository import OptionsByModel
from enginefleet.api.spec.rollout import PlacementOptions, Rollout
from enginefleet.api.spec.router import RouterSettings
from enginefleet.api.spec.router_rules import ROUTER_RULES
from enginefleet.api.spec.service import ServiceSettings
from enginefleet.api.spec.sizes import LARGEST_POD_SETTINGS_BYTES, check_size

SHA256_PATTERN = r"^[0-9a-fA-F]{64}$"


class ModelFormat(Schema):
    name: Literal["onnx", "triton", "tensorrt-llm"] = "onnx"
    """What is at `storageUri`: an ONNX file, a Triton repository, or a Hugging Face checkpoint for TensorRT-LLM."""


class SourceSpec(Schema):
    storage_uri: str = Field(max_length=4096)
    """The ONNX file: `https://`, `http://`, `hf://OWNER/REPO[@REVISION]/PATH`, `s3://BUCKET/KEY`,
    `gs://BUCKET/OBJECT`, `oci://REGISTRY/REPOSITORY:TAG[/PATH]` or `pvc://CLAIM/PATH`. External data is fetched from
    beside it.
    For `triton`, the repository's directory. For `tensorrt-llm`, the checkpoint's directory, such as `hf://OWNER/REPO`."""
    sha256: str | None = Field(None, pattern=SHA256_PATTERN)
    """The checksum that the ONNX file must have. A model with external data needs `digest` instead. For a checkpoint,
    the value of `status.source.digest`."""
    digest: str | None = Field(None, pattern=SHA256_PATTERN)
    """The digest that all the model's files together must have, in any format. It is the value of
    `status.source.digest`, and `enginefleet validate --model` prints it. Files that nodes hold under this digest are
    not downloaded again."""
    secret_name: str | None = None
    """A Secret in the model's namespace with credentials, a proxy or a CA for the download."""
    source_resources: Resources | None = None
    """CPU and memory of the pod that fetches the model. By default the chart's `source.resources`, fitted to the
    namespace's limit ranges and quotas."""


class ModelSpec(PodSettings, SourceSpec):
    model_format: ModelFormat = ModelFormat()
    """The model's format."""
    protocol: ProtocolName | None = None
    """What clients speak: Triton's own, by default, or for a language model OpenAI's API."""
    runtime: str = "default"
    """One of the chart's `runtimes`: a Triton image and its TensorRT."""
    fallback_runtimes: list[Annotated[str, Field(max_length=63)]] | None = Field(None, max_length=4)
    """Further runtimes. A GPU class that `runtime` cannot serve takes the first of these that can."""
    replicas: int = Field(1, ge=0, le=10000)
    """Triton pods, each on one GPU, or on `build.llm.tensorParallelism` GPUs."""
    suspend: bool = False
    """Holds back every change but `replicas`. What serves keeps serving."""
    build: Build = Build()
    """How engines are compiled."""
    validation: Validation = Validation()
    """What an engine must pass on a node before it serves there."""
    triton: TritonOptions = TritonOptions()
    """Triton's model configuration. A change here compiles nothing."""
    models: OptionsByModel | None = None
    """For a Triton repository: other options for some of its ONNX models, by name."""
    class_overrides: ClassOverrides = []
    """Other options for some GPU classes. A class takes the first entry that matches it."""
    accelerator_selector: AcceleratorSelector = AcceleratorSelector()
    """Which GPUs to use."""
    placement: PlacementOptions | None = None
    """Which nodes hold the engines."""
    rollout: Rollout = Rollout()
    """How pods are replaced."""
    router: RouterSettings | None = None
    """The HAProxy pods that balance, queue and hold the model's requests. They are there unless this turns them off."""
    canary_traffic_percent: int | None = Field(None, ge=0, le=100)
    """The share of requests that a new release gets, while the last good one keeps the rest. 100, or removing the
    field, promotes it. Needs the router."""
    sleep_after_seconds: int | None = Field(None, ge=1, le=366 * 86400)
    """After this long without a request the model gives up its GPUs, until the next one. Needs the router."""
    service: ServiceSettings = ServiceSettings()
    """The Service in front of the pods. A change applies at once, also under `suspend`, and restarts nothing."""
    access: Access = Access()
    """Who may call the model from outside its namespace. A change applies at once, also under `suspend`, and restarts
    nothing."""

    rules = (*FORMAT_RULES, *ROUTER_RULES)

    @property
    def router_settings(self) -> RouterSettings:
        return self.router or RouterSettings()

    @property
    def runtimes(self) -> list[str]:
        return list(dict.fromkeys([self.runtime, *(self.fallback_runtimes or [])]))

    def check_size(self) -> None:
        check_size("build, validation and acceleratorSelector", self.build, self.validation, self.accelerator_selector)
        check_size("classOverrides", *self.class_overrides)
        check_size("models", *(self.models or {}).values())
        check_size("the pod settings", self.pod_settings(), most=LARGEST_POD_SETTINGS_BYTES)

    def pod_settings(self) -> PodSettings:
        return PodSettings(**{name: getattr(self, name) for name in PodSettings.model_fields})


class InferenceModel(Resource):
    """A model to compile for each kind of GPU and serve behind one Service."""

    spec: ModelSpec
    """What to serve, and how."""
    status: ModelStatus = ModelStatus()
    """What the operator has made of the spec."""

    @property
    def short_name(self) -> str:
        """The name of the model's Deployment and Service."""
        return short_name(self.name)

    @property
    def retry_token(self) -> str:
        asked = self.metadata.annotations.get(RETRY_ANNOTATION)
        return fingerprint(asked) if asked else ""

    @property
    def rebuild_token(self) -> str:
        asked = self.metadata.annotations.get(REBUILD_ANNOTATION)
        return fingerprint(asked) if asked else ""

    @property
    def refetch_token(self) -> str:
        asked = self.metadata.annotations.get(REFETCH_ANNOTATION)
        return fingerprint(asked) if asked else ""

    @property
    def source_request(self) -> str:
        """A hash of all that bears on the source. Stored pins are recognised by it, so it must stay as it is."""
        refetch = self.metadata.annotations.get(REFETCH_ANNOTATION, "")
        spec = self.spec
        samples = [spec.validation.samples_uri] if spec.validation.samples_uri else []
        digest = [["digest", spec.digest.lower()]] if spec.digest else []
        sha256 = (spec.sha256 or "").lower()
        chat = ["chat template"] if spec.protocol == "openai" else []
        return fingerprint([spec.model_format.name, spec.storage_uri, sha256, refetch, *samples, *digest, *chat])
