"""InferenceModel, the only object that a user writes."""

from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.model_status import ModelStatus
from enginefleet.api.names import REBUILD_ANNOTATION, REFETCH_ANNOTATION, RETRY_ANNOTATION, fingerprint, short_name
from enginefleet.api.protocols import ProtocolName, protocol_named
from enginefleet.api.schema import Resource, Schema
from enginefleet.api.spec.accelerators import AcceleratorSelector
from enginefleet.api.spec.access import Access
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.api.spec.build import CALIBRATED, Build, TritonOptions, Validation
from enginefleet.api.spec.format_rules import FORMAT_RULES
from enginefleet.api.spec.overrides import ClassOverrides, override_for
from enginefleet.api.spec.pod import PodSettings, Resources
from enginefleet.api.spec.repository import OptionsByModel
from enginefleet.api.spec.rollout import PlacementOptions, Rollout
from enginefleet.api.spec.router import ROUTER_RULES, RouterOptions
from enginefleet.api.spec.service import ServiceSettings
from enginefleet.api.spec.sharing import Sharing
from enginefleet.api.spec.sizes import LARGEST_POD_SETTINGS_BYTES, check_size
from enginefleet.api.spec.tracing import Tracing
from enginefleet.api.spec.tuning import Tuning
from enginefleet.api.tuning import SearchLimits

SHA256_PATTERN = r"^[0-9a-fA-F]{64}$"


class ModelFormat(Schema):
    name: Literal["onnx", "triton", "tensorrt-llm"] = "onnx"
    """What `storageUri` holds: an ONNX file (`onnx`), a Triton model repository (`triton`), or a Hugging Face
    checkpoint (`tensorrt-llm`)."""


class SourceSpec(Schema):
    """The fields of a spec that say where the model's files come from."""

    storage_uri: str = Field(max_length=4096)
    """Where the model is. For `onnx` it names the file, as `https://HOST/PATH`, `http://HOST/PATH`,
    `hf://OWNER/REPO[@REVISION]/PATH`, `s3://BUCKET/KEY`, `gs://BUCKET/OBJECT`, `oci://REGISTRY/REPOSITORY:TAG[/PATH]`
    or `pvc://CLAIM/PATH`, and external data is fetched from beside it. For `triton` it names the repository's
    directory, which cannot be on a web server. For `tensorrt-llm` it names the checkpoint's directory, such as
    `hf://OWNER/REPO`."""
    sha256: str | None = Field(None, pattern=SHA256_PATTERN)
    """The SHA-256 that the ONNX file must have. A model with external data, and a repository, need `digest` instead.
    For a checkpoint, it takes the value of `status.source.digest`."""
    digest: str | None = Field(None, pattern=SHA256_PATTERN)
    """The digest that all of the model's files must have together, in any format. `status.source.digest` shows it, and
    `enginefleet validate --model` prints it. Files that nodes already hold under this digest are not downloaded
    again."""
    secret_name: str | None = None
    """The name of a Secret in the model's namespace with credentials, a proxy or a CA for the download."""
    source_resources: Resources | None = None
    """The CPU and memory of the pod that fetches the model. The default is the chart's `source.resources`, fitted to
    the namespace's limit ranges and quotas."""


class ModelSpec(PodSettings, SourceSpec):
    model_format: ModelFormat = ModelFormat()
    """The model's format."""
    protocol: ProtocolName | None = None
    """The API that clients use: Triton's own (the default), or OpenAI's, which is only for `tensorrt-llm`."""
    runtime: str = "default"
    """The name of one of the chart's `runtimes`, each of which is a Triton image with its TensorRT version."""
    fallback_runtimes: list[Annotated[str, Field(max_length=63)]] | None = Field(None, max_length=4)
    """Further runtimes, in order. A GPU class that `runtime` cannot serve uses the first of these that can."""
    replicas: int = Field(1, ge=0, le=10000)
    """The number of Triton pods. Each uses one GPU, a share of one with `sharing`, or `build.llm.tensorParallelism`
    GPUs. The router takes at most 256, so a larger model serves without it, and cannot ask for it, a canary, sleep,
    tokens or TLS. With `autoscaling`, only 0 has an effect, which stops the model."""
    autoscaling: Autoscaling | None = None
    """Lets the operator choose the number of pods and their GPUs: the cheapest that hold a latency target. It needs the
    router."""
    suspend: bool = False
    """Whether changes to the spec are held back, except those to `replicas`, `service` and `access`. The current
    release keeps serving."""
    build: Build = Build()
    """How engines are compiled."""
    validation: Validation = Validation()
    """The accuracy check that an engine must pass on a node before it serves there."""
    triton: TritonOptions = TritonOptions()
    """Triton's model configuration, for the format `onnx`. A change here compiles nothing."""
    tuning: Tuning | None = None
    """Searches each GPU class's fastest batch, instance count and queue delay on idle GPUs, for the format `onnx`."""
    models: OptionsByModel | None = None
    """For a Triton repository, options that differ for some of its ONNX models, by model name."""
    class_overrides: ClassOverrides = []
    """Options that differ for some GPU classes. A class uses the first entry that matches it. Not for
    `tensorrt-llm`."""
    accelerator_selector: AcceleratorSelector = AcceleratorSelector()
    """Which GPUs may serve the model."""
    sharing: Sharing | None = None
    """Lets the pods share GPUs with other models', by their memory and load. Not for `tensorrt-llm`."""
    placement: PlacementOptions | None = None
    """Which nodes hold the engines."""
    rollout: Rollout = Rollout()
    """How pods are replaced."""
    router: RouterOptions | None = None
    """The HAProxy pods that balance, queue and hold the model's requests. They run unless `enabled` is false."""
    canary_traffic_percent: int | None = Field(None, ge=0, le=100)
    """The percentage of requests that a new release gets, while the last good one gets the rest. Set it to 100, or
    remove it, to promote the new release. It needs the router."""
    sleep_after_seconds: int | None = Field(None, ge=1, le=366 * 86400)
    """How long the model may go without a request before it scales to zero. The next request wakes it. It needs the
    router."""
    service: ServiceSettings = ServiceSettings()
    """The Service in front of the pods. A change applies at once, also under `suspend`, and restarts nothing."""
    access: Access = Access()
    """Who may call the model, and with which tokens and TLS. A change applies at once, also under `suspend`, and
    restarts no Triton pod."""
    tracing: Tracing | None = None
    """Makes the pods send OpenTelemetry traces of their requests. A change replaces the pods, and compiles nothing."""

    rules = (*FORMAT_RULES, *ROUTER_RULES)

    @property
    def router_settings(self) -> RouterOptions:
        return self.router or RouterOptions()

    @property
    def shares_gpus(self) -> bool:
        return self.sharing is not None and self.sharing.enabled

    @property
    def least_replicas(self) -> int:
        """The pods that must serve for the model to be ready."""
        return self.autoscaling.min_replicas if self.autoscaling and self.replicas else self.replicas

    @property
    def most_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas

    @property
    def runtimes(self) -> list[str]:
        return list(dict.fromkeys([self.runtime, *(self.fallback_runtimes or [])]))

    @property
    def is_searched(self) -> bool:
        """Whether the spec asks for a search on any GPU class."""
        return bool(self.tuning and self.tuning.enabled) or "auto" in self.precisions

    @property
    def precisions(self) -> set[str | None]:
        """The precisions that `build` and `classOverrides` ask for."""
        return {self.build.precision, *(override.precision for override in self.class_overrides if override.precision)}

    @property
    def is_calibrated(self) -> bool:
        """Whether some GPU class's precision needs a calibration on the samples."""
        return not self.precisions.isdisjoint(CALIBRATED)

    def search_limits(self, gpu_class: str) -> SearchLimits | None:
        """Returns what is searched on this GPU class, or None if nothing is."""
        tuning = self.tuning or Tuning(enabled=False)
        override = override_for(self.class_overrides, gpu_class)
        limits = SearchLimits(
            precision=((override and override.precision) or self.build.precision) == "auto",
            serving=tuning.enabled,
            max_latency_ms=tuning.max_latency_ms or (self.autoscaling.target_latency_ms if self.autoscaling else None),
            memory_mib=self.sharing.memory_mib if self.sharing and self.shares_gpus else None,
            timeout_seconds=tuning.timeout_seconds,
        )
        return limits if limits.precision or limits.serving else None

    def check_size(self) -> None:
        """Raises a Failure if a part of the spec is too large to store in GpuNodes or in the status."""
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
    """The model's state, as the operator last saw it."""

    @property
    def short_name(self) -> str:
        """The name of the model's Service, and the start of the names of its other objects."""
        return short_name(self.name)

    @property
    def retry_token(self) -> str:
        return self._annotation_hash(RETRY_ANNOTATION)

    @property
    def rebuild_token(self) -> str:
        return self._annotation_hash(REBUILD_ANNOTATION)

    @property
    def refetch_token(self) -> str:
        return self._annotation_hash(REFETCH_ANNOTATION)

    def _annotation_hash(self, key: str) -> str:
        value = self.metadata.annotations.get(key)
        return fingerprint(value) if value else ""

    @property
    def source_request(self) -> str:
        """A hash of every field that bears on the source. Stored pins are recognised by it, so it must not change."""
        refetch = self.metadata.annotations.get(REFETCH_ANNOTATION, "")
        spec = self.spec
        samples = [spec.validation.samples_uri] if spec.validation.samples_uri else []
        digest = [["digest", spec.digest.lower()]] if spec.digest else []
        sha256 = (spec.sha256 or "").lower()
        chat = ["chat template"] if protocol_named(spec.protocol).is_chat else []
        return fingerprint([spec.model_format.name, spec.storage_uri, sha256, refetch, *samples, *digest, *chat])
