"""A revision, which is what a pod serves, and the two hashes that name it and its engines.

Changing either hash rebuilds every engine or restarts every pod in every cluster. Golden tests pin both.
"""

from enginefleet.api.names import fingerprint, short_name
from enginefleet.api.protocols import ProtocolName
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Json, Metadata, Schema
from enginefleet.api.spec.accelerators import GpuFilter
from enginefleet.api.spec.build import (
    QUANTIZED,
    EngineOptions,
    EnginePrecision,
    TritonOptions,
    Validation,
    quantized_among,
)
from enginefleet.api.spec.llm import Checkpoint
from enginefleet.api.spec.overrides import ClassOverrides, override_for
from enginefleet.api.spec.repository import ONNX_RUNTIME, ModelOptions, OptionsByModel, RepositoryModel
from enginefleet.api.tuning import TunedSetting

_HASH_VERSION = 1

CONVERTER_VERSION = 3
"""The version of the steps before the compiler, and of the accuracy check. Raising it rebuilds and rolls out every
model."""


class Revision(Schema):
    name: str = ""
    """The model's name and a hash of the other fields."""
    runtime_name: str
    """The spec's `runtime`."""
    runtime: Runtime
    """The chart's definition of that runtime."""
    source_digest: str
    """The digest of the model's files."""
    model_digest: str | None = None
    """The digest of the model's files without validation samples or a chat template, which affect no engine. It is
    absent if there are neither."""
    samples_digest: str | None = None
    """The SHA-256 of the file at `validation.samplesUri`. It is absent where that file is among the source's files."""
    format: str = "onnx"
    """The spec's `modelFormat.name`."""
    protocol: ProtocolName = "triton"
    """The spec's `protocol`."""
    conversion: int = 1
    """The converter version when the revision was named. It covers the steps before the compiler, and the accuracy
    check."""
    rebuild: str = ""
    """A hash of the model's `enginefleet.dev/rebuild` annotation."""
    checkpoint: Checkpoint | None = None
    """The configuration of a language model."""
    members: list[RepositoryModel] | None = None
    """The models of a Triton repository."""
    models: OptionsByModel | None = None
    """The spec's `models`."""
    engine: EngineOptions = EngineOptions()
    """The fields of the spec's `build` that shape the engine."""
    triton: TritonOptions = TritonOptions()
    """The spec's `triton`."""
    validation: Validation = Validation()
    """The spec's `validation`."""
    gpus: GpuFilter = GpuFilter()
    """The GPUs that may serve it."""
    after: list[str] = []
    """For a fallback runtime, the runtimes that come before it. The revision is only for GPUs that none of them can
    serve."""
    overrides: ClassOverrides = []
    """The spec's `classOverrides`."""
    tuned: dict[str, TunedSetting] = {}
    """The setting that the search found, for each GPU class on which it beat the ordinary one."""

    @property
    def weights_digest(self) -> str:
        """A digest that differs between two revisions exactly when their models do."""
        return self.model_digest or self.source_digest

    @property
    def gpus_per_pod(self) -> int:
        return self.engine.llm.tensor_parallelism

    @property
    def is_outdated(self) -> bool:
        """Whether it has another converter version than this release's. Nodes keep its engines, but can build no
        more."""
        return self.conversion != CONVERTER_VERSION

    def can_be_made_by(self, runtime: Runtime) -> bool:
        return runtime == self.runtime and not self.is_outdated

    def for_class(self, gpu_class: str) -> "Revision":
        """Returns the revision with this class's entry of `classOverrides` and its tuned setting applied."""
        own = self._overridden(gpu_class)
        if setting := self.tuned.get(gpu_class):
            return own.replace(engine=setting.engine_options(own.engine), triton=setting.triton_options(own.triton))
        return own.replace(engine=own.engine.replace(precision=None)) if own.engine.precision == "auto" else own

    def with_setting(self, gpu_class: str, setting: TunedSetting | None) -> "Revision":
        """Returns the revision with this setting on the class, or with the ordinary one. Its name stays."""
        others = {name: other for name, other in self.tuned.items() if name != gpu_class}
        return self.replace(tuned=others | ({gpu_class: setting} if setting else {}))

    @property
    def untuned(self) -> "Revision":
        """The revision without its name and its tuned settings, for comparison."""
        return self.replace(name="", tuned={})

    def _overridden(self, gpu_class: str) -> "Revision":
        if not (override := override_for(self.overrides, gpu_class)):
            return self
        models = self.models and {
            name: own.replace(precision=override.precision or own.precision) for name, own in self.models.items()
        }
        engine, triton = override.engine_options(self.engine), override.triton_options(self.triton)
        return self.replace(engine=engine, triton=triton, models=models)

    @property
    def quantized_precisions(self) -> list[EnginePrecision]:
        """The precisions for which some GPU class may need a recipe."""
        return quantized_among({self.engine.precision, *(override.precision for override in self.overrides)})

    @property
    def calibration_key(self) -> str:
        """A hash of all that the recipes depend on."""
        samples, limits = self.samples_digest or self.source_digest, self.validation.replace(samples_uri=None)
        graph = self.engine.replace(precision=None, workspace_mib=None, optimization_level=None)
        options = [graph.without_defaults(), self.conversion, self.rebuild]
        return fingerprint([self.weights_digest, samples, limits.without_defaults(), *options])

    @property
    def most_instances(self) -> int:
        return max([self.triton.instance_count, *(model.instances or 1 for model in self.members or [])])

    def options_of(self, model: str) -> ModelOptions:
        return (self.models or {}).get(model) or ModelOptions()

    def plan_keys(self, gpu_class: str) -> dict[str, str]:
        """Returns, for each `MODEL/VERSION` of a repository that becomes an engine, a hash of all that shapes its
        plan."""
        keys, revision = {}, self.for_class(gpu_class)
        for model in self.members or []:
            own = revision.options_of(model.name)
            for version, graph in (model.graphs or {}).items() if own.backend != ONNX_RUNTIME else ():
                # Unlike the spec's defaults, these two options override config.pbtxt and must fit the graph.
                explicit = own.model_dump(include={"max_batch_size", "profiles"}, exclude_none=True)
                options = own.engine_options(revision.engine).without_defaults()
                keys[f"{model.name}/{version}"] = self._key([graph, sorted(explicit)], options, "", gpu_class)
        return keys

    def named_for(self, model: Metadata) -> "Revision":
        content = fingerprint([_HASH_VERSION, model.uid, self.replace(name="").without_defaults()])
        return self.replace(name=f"{short_name(model.name)}-{content}")

    def engine_key(self, namespace: str, gpu_class: str) -> str:
        """Returns the engine's cache key. A repository's covers only its plans, so its other files may change."""
        if self.members:
            return self._key(sorted({*self.plan_keys(gpu_class).values()}), {}, namespace, gpu_class)
        options = self.for_class(gpu_class).engine
        calibration = {"calibration": self.calibration_key} if options.precision in QUANTIZED else {}
        return self._key(self.weights_digest, options.without_defaults() | calibration, namespace, gpu_class)

    def _key(self, source: object, options: Json, namespace: str, gpu_class: str) -> str:
        inputs = {
            "namespace": namespace,
            "source": source,
            "options": options,
            "plugins": [plugin.sha256 for plugin in self.runtime.plugins],
            "tensorrt": self.runtime.tensorrt_version,
            "tensorrt-llm": self.runtime.tensorrt_llm_version,
            "class": gpu_class,
        }
        later_fields = self.model_dump(include={"conversion", "rebuild"}, exclude_defaults=True)
        return fingerprint([_HASH_VERSION, inputs | later_fields], 32)

    def source_key(self, namespace: str) -> str:
        return fingerprint([_HASH_VERSION, namespace, self.source_digest], 32)

    def samples_key(self, namespace: str) -> str | None:
        return (
            fingerprint([_HASH_VERSION, namespace, "samples", self.samples_digest], 32) if self.samples_digest else None
        )

    def source_digests(self, namespace: str) -> dict[str, str]:
        """Returns the digest of each cached source that a node needs, by cache key."""
        entries = {self.source_key(namespace): self.source_digest, self.samples_key(namespace): self.samples_digest}
        return {key: digest for key, digest in entries.items() if key and digest}
