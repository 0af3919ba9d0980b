"""The format `tensorrt-llm`: a Hugging Face checkpoint, served as engines or by TensorRT-LLM's PyTorch backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from enginefleet.api.gpunode import Gpu
from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.api.problem import Problem
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.source.fetch import IntendedUse, ModelDescription
from enginefleet.api.spec.llm import DEFAULT_BATCH
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.directory import describe, describe_local
from enginefleet.engine.llm.fetch import fetch_checkpoint
from enginefleet.engine.llm.planning.backend import check_intent, choose_backend
from enginefleet.engine.llm.planning.gpu_fit import bytes_per_gpu, gpu_problem
from enginefleet.engine.llm.planning.limits import resolve_limits
from enginefleet.formats.base import Downloads, HostResources
from enginefleet.transfer.tree import file_digests, joint_digest

_CONFIG_FILE, _LARGEST_CONFIG_BYTES = "config.json", 16 << 20


class TensorrtLlm:
    build_step = "enginefleet.engine.llm.build"
    verify_step = "enginefleet.engine.llm.verify"
    calibrate_step: str | None = None
    compare_step: str | None = None
    load_step: str | None = None
    graph_file: str | None = None
    late_files: tuple[str, ...] = files.CHAT_TEMPLATES
    local_checks: tuple[str, ...] = ()
    needs_empty_dirs = True  # NCCL needs more than 64 MiB of shared memory, and MPI needs /tmp
    has_several_models = False
    has_many_streams = True

    def intended_use(self, spec: ModelSpec, runtimes: Sequence[Runtime]) -> IntendedUse:
        return IntendedUse(options=spec.build.llm, protocol=spec.protocol or "triton", runtimes=list(runtimes))

    def entry_uri(self, storage_uri: str) -> str:
        # Only a web URL has a query. In other schemes, a question mark is part of a name.
        path, mark, query = storage_uri.partition("?") if storage_uri.startswith("http") else (storage_uri, "", "")
        return f"{path.removesuffix(f'/{_CONFIG_FILE}').rstrip('/')}/{_CONFIG_FILE}{mark}{query}"

    def collect(self, downloads: Downloads, sha256: str | None, intent: IntendedUse | None = None) -> None:
        config = downloads.entry(_CONFIG_FILE, _LARGEST_CONFIG_BYTES, "the limit of 16 MiB for a configuration")
        fetch_checkpoint(
            lambda name: config if name == _CONFIG_FILE else downloads.beside(name), downloads.several, intent
        )
        if sha256:
            digests = file_digests(config.parent)
            essential = {name: digest for name, digest in digests.items() if name not in self.late_files}
            if sha256.lower() not in (found := joint_digest(digests), joint_digest(essential)):
                raise Failure(Reason.CHECKSUM_MISMATCH, f"the checkpoint has the digest {found}, not {sha256.lower()}")

    def describe_fetched(self, directory: Path) -> ModelDescription:
        return ModelDescription(checkpoint=describe(directory))

    def describe_local(self, path: Path, sha256: str | None) -> ModelDescription:
        """Describes a copy that may be only a configuration, so that limits can be tried before a download."""
        return ModelDescription(checkpoint=describe_local(path))

    def looks_like_own(self, path: Path) -> bool:
        return path.is_dir() or path.suffix == ".json"

    def check_spec(self, spec: ModelSpec, description: ModelDescription) -> None:
        assert description.checkpoint is not None
        try:
            check_intent(description.checkpoint, self.intended_use(spec, []))
        except Failure as failure:
            raise FieldFailure(failure.reason, "spec.build.llm", failure.message) from failure

    def unpinned_files(self, spec: ModelSpec, model_digest: str) -> str | None:
        return None  # a checkpoint's `sha256` is the digest of all its files

    def why_not_runtime(self, runtime: Runtime, spec: ModelSpec, description: ModelDescription) -> str | None:
        if not runtime.tensorrt_llm_version:
            return "it has no tensorrtLlmVersion"
        if description.checkpoint:
            choose_backend(description.checkpoint, spec.build.llm, runtime)
        return None

    def why_not_gpu(self, revision: Revision, gpu: Gpu) -> Problem | None:
        # `enginefleet explain` asks before the checkpoint has been read.
        return (
            gpu_problem(revision.checkpoint, revision.engine.llm, revision.runtime, gpu)
            if revision.checkpoint
            else None
        )

    def build_bytes(self, revision: Revision, source_bytes: int) -> int:
        assert revision.checkpoint is not None
        return bytes_per_gpu(revision.checkpoint, revision.engine.llm)

    def pod_requests(self, revision: Revision, source_bytes: int) -> HostResources:
        # Each rank keeps a core busy, and the weights pass through the host's memory as they load.
        ranks = revision.gpus_per_pod
        return HostResources(1000 * ranks, (4 << 30) * ranks + source_bytes // 2)

    def request_limit(self, revision: Revision, interface: Interface | None, speed: float | None) -> int:
        """Allows one full batch running and one waiting."""
        return 2 * (revision.engine.llm.max_batch_size or DEFAULT_BATCH)

    def lost_limits(self, before: Revision, after: Revision) -> list[str]:
        if not (before.checkpoint and after.checkpoint):
            return []
        try:
            old = resolve_limits(before.checkpoint, before.engine.llm)
        except Failure:  # an earlier release of enginefleet took options that this one refuses
            return []
        new = resolve_limits(after.checkpoint, after.engine.llm)
        # A smaller batch refuses nothing: requests wait their turn.
        limits = {
            "maxInputLen": (old.max_input_len, new.max_input_len),
            "maxSeqLen": (old.max_seq_len, new.max_seq_len),
        }
        # The server takes any prompt that fits one step and leaves a token for the answer.
        if new.max_num_tokens < min(old.max_seq_len, new.max_seq_len) - 1:
            limits["maxNumTokens"] = (old.max_num_tokens, new.max_num_tokens)
        return [f"{name} is now {now} tokens, not {was}" for name, (was, now) in limits.items() if now < was]

    def why_other_prompts(self, before: Revision, after: Revision) -> str | None:
        assert before.checkpoint
        assert after.checkpoint
        try:
            old, new = (
                resolve_limits(before.checkpoint, before.engine.llm),
                resolve_limits(after.checkpoint, after.engine.llm),
            )
        except Failure as failure:
            return f"the serving release has options that are now refused: {failure.message}"
        is_same = (old.longest_verified_prompt, old.images) == (new.longest_verified_prompt, new.images)
        return None if is_same else "maxInputLen or the number of images changed, and with it verification's prompts"

    def example_values(self, spec: ModelSpec, interface: Interface) -> Mapping[str, Sequence[float | str]]:
        # Where a model takes several images, the text must say where each goes.
        takes_several = any(shapes.max[0] > 1 for accepted in interface.accepted_shapes for shapes in accepted.values())
        return {"text_input": ["<image>\n" * takes_several + "Once upon a time"], "max_tokens": [16]}
