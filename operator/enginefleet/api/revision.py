"""What a pod serves, and the two hashes that name it and its engines.

Changing either hash rebuilds every engine or restarts every pod in every cluster. Tests pin both.
"""

from enginefleet.api.accelerators import GpuFilter
from enginefleet.api.build import EngineOptions, TritonOptions, Validation
from enginefleet.api.llm import Checkpoint
from enginefleet.api.names import fingerprint, short_name
from enginefleet.api.overrides import ClassOverride, ClassOverrides
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Metadata, Schema

_HASH_VERSION = 1

_CONVERSION_2, _REBUILD, _SAMPLE_FILES = "Conversion2", "Rebuild", "SampleFiles"
_CLASS_OVERRIDES = "ClassOverrides"
FEATURES = (_CONVERSION_2, _REBUILD, _SAMPLE_FILES, _CLASS_OVERRIDES)
"""All that a revision may need of an agent. An older agent would drop the fields, and compute another key."""


class Revision(Schema):
    name: str = ""
    """The model's name and a hash of the other fields."""
    runtime_name: str
    """The spec's `runtime`."""
    runtime: Runtime
    """That runtime, as the chart defined it."""
    source_digest: str
    """The digest of the model's files."""
    model_digest: str | None = None
    """Set where the source includes validation samples, which shape no engine: its digest without those."""
    format: str = "onnx"
    """The spec's `modelFormat.name`."""
    conversion: int = 1
    """The version of the steps before the compiler. A model keeps its own until it is built again."""
    rebuild: str = ""
    """A hash of the model's `enginefleet.dev/rebuild` annotation."""
    checkpoint: Checkpoint | None = None
    """A language model's configuration."""
    engine: EngineOptions = EngineOptions()
    """The fields of the spec's `build` that shape the engine."""
    triton: TritonOptions = TritonOptions()
    """The spec's `triton`."""
    validation: Validation = Validation()
    """The spec's `validation`."""
    gpus: GpuFilter = GpuFilter()
    """The GPUs that may serve it."""
    after: list[str] = []
    """For a fallback: the runtimes that come first. It is only for GPUs that none of them can serve."""
    overrides: ClassOverrides = []
    """The spec's `classOverrides`."""

    @property
    def gpus_per_pod(self) -> int:
        return self.engine.llm.tensor_parallelism

    @property
    def features(self) -> set[str]:
        needs = {_CONVERSION_2: self.conversion > 1, _REBUILD: self.rebuild, _SAMPLE_FILES: self.validation.samples_uri}
        needs[_CLASS_OVERRIDES] = bool(self.overrides)
        return {feature for feature, is_needed in needs.items() if is_needed}

    def override_for(self, gpu_class: str) -> ClassOverride | None:
        return next((override for override in self.overrides if override.selector.matches(gpu_class)), None)

    def for_class(self, gpu_class: str) -> "Revision":
        """With the options that hold on this class."""
        if not (override := self.override_for(gpu_class)):
            return self
        return self.replace(engine=override.engine_options(self.engine), triton=override.triton_options(self.triton))

    def named_for(self, model: Metadata) -> "Revision":
        content = fingerprint([_HASH_VERSION, model.uid, self.replace(name="").without_defaults()])
        return self.replace(name=f"{short_name(model.name)}-{content}")

    def engine_key(self, namespace: str, gpu_class: str) -> str:
        inputs = {
            "namespace": namespace,
            "source": self.model_digest or self.source_digest,
            "options": self.for_class(gpu_class).engine.without_defaults(),
            "plugins": [plugin.sha256 for plugin in self.runtime.plugins],
            "tensorrt": self.runtime.tensorrt_version,
            "tensorrt-llm": self.runtime.tensorrt_llm_version,
            "class": gpu_class,
        }
        since_added = self.model_dump(include={"conversion", "rebuild"}, exclude_defaults=True)
        return fingerprint([_HASH_VERSION, inputs | since_added], 32)

    def source_key(self, namespace: str) -> str:
        return fingerprint([_HASH_VERSION, namespace, self.source_digest], 32)
