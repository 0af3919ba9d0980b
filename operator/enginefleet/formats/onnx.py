"""The format `onnx`: one graph, with its external data, compiled into one TensorRT plan."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from enginefleet.api.gpunode import Gpu
from enginefleet.api.interface import DYNAMIC, Interface, Signature, Tensor
from enginefleet.api.model import ModelSpec
from enginefleet.api.problem import Problem, Scope
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.source.fetch import IntendedUse, ModelDescription
from enginefleet.api.spec.build import LEAST_SM_FOR_FP8
from enginefleet.api.spec.router import DEFAULT_REQUEST_LIMIT, WORK_SECONDS
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.engine.export_advice import CONFIG, advice_from, not_onnx, other_format
from enginefleet.engine.onnx.inputs.inline_samples import check_samples
from enginefleet.engine.onnx.inputs.name_hints import InputKind, guess_input_kind
from enginefleet.engine.profiles.class_overrides import blamed_on_override, check_covered, overridden_profiles
from enginefleet.engine.profiles.from_spec import check_batch_limit, profiles_from_spec
from enginefleet.engine.task import MODEL_FILE
from enginefleet.engine.triton.batching import check_preferred_batches, largest_batch
from enginefleet.formats.base import Downloads, HostResources
from enginefleet.transfer.tree import file_digest


class Onnx:
    """An ONNX graph. Its loader is imported late, since the operator and the agent do without onnx and numpy."""

    build_step = "enginefleet.engine.onnx.build"
    verify_step = "enginefleet.engine.onnx.verify"
    calibrate_step: str | None = "enginefleet.engine.onnx.quantize.calibrate"
    compare_step: str | None = "enginefleet.engine.comparison.step"
    load_step: str | None = "enginefleet.engine.onnx.load"
    graph_file: str | None = MODEL_FILE
    late_files: tuple[str, ...] = ()
    local_checks: tuple[str, ...] = ("enginefleet.engine.onnx.local_check:check_graph",)
    needs_empty_dirs = False
    has_several_models = False
    has_many_streams = False

    def intended_use(self, spec: ModelSpec, runtimes: Sequence[Runtime]) -> IntendedUse | None:
        return None

    def entry_uri(self, storage_uri: str) -> str:
        return storage_uri

    def collect(self, downloads: Downloads, sha256: str | None, intent: IntendedUse | None = None) -> None:
        from enginefleet.engine.onnx.graph.loading import LARGEST_GRAPH_BYTES, external_files, read_graph

        model = downloads.entry(MODEL_FILE, LARGEST_GRAPH_BYTES, "the ONNX format's limit of 2 GiB")
        _check_checksum(model, sha256)
        locations = list(external_files(read_graph(model)))
        _check_no_clash(locations)
        for location, path in zip(locations, downloads.several(locations), strict=True):
            if not path:
                raise Failure(Reason.MISSING_EXTERNAL_DATA, f"the weights file {location!r} is not beside the model")

    def describe_fetched(self, directory: Path) -> ModelDescription:
        return self.describe_local(directory / MODEL_FILE, None)

    def describe_local(self, path: Path, sha256: str | None) -> ModelDescription:
        from enginefleet.engine.onnx.model_check import check_onnx_file

        if path.is_dir():
            raise _not_a_file(path)
        try:
            inputs = check_onnx_file(path)
        except Failure as failure:
            if failure.reason in (Reason.CORRUPT_ONNX, Reason.MODEL_TOO_LARGE) and (kind := other_format(path)):
                advice = advice_from(path.with_name(CONFIG), str(path.parent))
                raise not_onnx(f"{path.name} is {kind}, not ONNX", advice) from failure
            raise
        _check_checksum(path, sha256)
        return ModelDescription(inputs=inputs)

    def looks_like_own(self, path: Path) -> bool:
        return not path.is_dir() and path.suffix != ".json"

    def check_spec(self, spec: ModelSpec, description: ModelDescription) -> None:
        if inputs := description.inputs:
            _check_batches(inputs, spec)
            for index, options in overridden_profiles(spec):
                with blamed_on_override(index):
                    check_covered(profiles_from_spec(inputs, spec.build), profiles_from_spec(inputs, options))
                    _check_batches(inputs, spec.replace(build=options))
            check_samples(inputs, spec.validation)

    def unpinned_files(self, spec: ModelSpec, model_digest: str) -> str | None:
        # A lone file's digest is its SHA-256, so a digest that differs from `sha256` covers more files.
        is_fixed = spec.digest or (spec.storage_uri.startswith("oci://") and "@sha256:" in spec.storage_uri)
        if is_fixed or not spec.sha256 or spec.sha256.lower() == model_digest:
            return None
        return f"sha256 pins the ONNX file, but not the weights beside it. To pin all files, set digest: {model_digest}"

    def pod_requests(self, revision: Revision, source_bytes: int) -> HostResources:
        options = [revision.triton, *(override.triton_options(revision.triton) for override in revision.overrides)]
        instances = max(
            [*(triton.instance_count for triton in options), *(s.instance_count for s in revision.tuned.values())]
        )
        # An engine passes through the host's memory as it loads.
        return HostResources(100 + 100 * instances, (1 << 30) + source_bytes)

    def request_limit(self, revision: Revision, interface: Interface | None, speed: float | None) -> int:
        """Allows each instance one full batch running and one waiting, or `WORK_SECONDS` of work if that is more."""
        models: Sequence[Signature] = interface.models or [interface] if interface else []
        batches = sum(max(m.max_batch_size, 1) if not m.joining or m.joining.enabled else 1 for m in models)
        by_speed = min(math.ceil(speed * WORK_SECONDS), DEFAULT_REQUEST_LIMIT) if speed else DEFAULT_REQUEST_LIMIT
        return max(2 * batches * revision.most_instances, by_speed)

    def why_other_prompts(self, before: Revision, after: Revision) -> str | None:
        return None

    def example_values(self, spec: ModelSpec, interface: Interface) -> Mapping[str, Sequence[float | str]]:
        # A mask of zeros hides everything, and a mean over nothing is NaN.
        masks = {tensor.name: [1.0] for tensor in interface.inputs if guess_input_kind(tensor.name) is InputKind.MASK}
        return masks | {name: tensor.data for sample in spec.validation.samples[:1] for name, tensor in sample.items()}

    def why_not_runtime(self, runtime: Runtime, spec: ModelSpec, description: ModelDescription) -> str | None:
        return "it is for TensorRT-LLM, and has no backend for plans" if runtime.tensorrt_llm_version else None

    def why_not_gpu(self, revision: Revision, gpu: Gpu) -> Problem | None:
        if gpu.sm >= LEAST_SM_FOR_FP8 or revision.for_class(gpu.gpu_class).engine.precision != "fp8":
            return None
        message = f"the precision fp8 needs SM {LEAST_SM_FOR_FP8} or newer, and {gpu.product} has SM {gpu.sm}"
        return Problem.of(Reason.DTYPE_NOT_ON_GPU, message, scope=Scope.CLASS)

    def lost_limits(self, before: Revision, after: Revision) -> list[str]:
        return []

    def build_bytes(self, revision: Revision, source_bytes: int) -> int:
        # The builder times its kernels on tensors of the profiles' shapes, here taken to be of four bytes a value.
        values = [sum(math.prod(shapes.max) for shapes in profile.values()) for profile in revision.engine.profiles]
        return 2 * source_bytes + 4 * max(values, default=0) + ((revision.engine.workspace_mib or 0) << 20)


def _not_a_file(directory: Path) -> Failure:
    graph = min([*directory.glob("*.onnx"), *directory.glob("onnx/*.onnx")], default=None)
    if not graph and (advice := advice_from(directory / CONFIG, str(directory))):
        return not_onnx(f"{directory} holds no ONNX file", advice)
    example = f", such as {graph}" if graph else ""
    return Failure(Reason.INVALID_SPEC, f"{directory} is a directory, but the format onnx takes one file{example}")


def _check_batches(inputs: list[Tensor], spec: ModelSpec) -> None:
    """Checks the batch sizes, as far as is possible before the rest of a profile is derived."""
    profiles, limit = profiles_from_spec(inputs, spec.build), spec.build.max_batch_size
    if all(len(profile) == len(inputs) for profile in profiles):
        check_batch_limit(profiles, limit)
        check_preferred_batches(largest_batch(inputs, profiles), spec.triton)
    elif all(tensor.shape[0] == DYNAMIC for tensor in inputs):
        check_preferred_batches(limit or 0, spec.triton)


def _check_checksum(model: Path, sha256: str | None) -> None:
    if sha256 and (found := file_digest(model)) != sha256.lower():
        message = f"the ONNX file has the SHA-256 {found}, not {sha256.lower()}"
        raise FieldFailure(Reason.CHECKSUM_MISMATCH, "spec.sha256", message)


def _check_no_clash(locations: list[str]) -> None:
    files = {MODEL_FILE, *locations}
    for location in locations:
        if location == MODEL_FILE or not files.isdisjoint(map(str, PurePosixPath(location).parents)):
            raise Failure(
                Reason.UNSAFE_EXTERNAL_DATA,
                f"the weights file {location!r} would take the place of {MODEL_FILE} or of other weights",
            )
