"""The format `triton`: a model repository. Each ONNX model becomes an engine, and the rest is served unchanged."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.api.revision import Revision
from enginefleet.api.source.fetch import TERMINATION_MESSAGE_BYTES, IntendedUse, ModelDescription
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.engine.model_repository.source.ignored_files import is_repository_file
from enginefleet.formats.base import Downloads
from enginefleet.formats.onnx import Onnx

_MAX_DESCRIPTION_BYTES = TERMINATION_MESSAGE_BYTES - 512  # the rest is for the digest, the version and the certificate


class TritonRepository(Onnx):
    """A Triton repository. Its reader is imported late, for the same reason as in `Onnx`."""

    build_step = "enginefleet.engine.model_repository.build"
    verify_step = "enginefleet.engine.model_repository.verify"
    calibrate_step: str | None = None
    load_step: str | None = None
    graph_file: str | None = None
    local_checks: tuple[str, ...] = ("enginefleet.engine.model_repository.local_check:check_repository",)
    needs_empty_dirs = True  # the Python backend needs more than 64 MiB of shared memory
    has_several_models = True

    def entry_uri(self, storage_uri: str) -> str:
        return f"{storage_uri.rstrip('/')}/"

    def collect(self, downloads: Downloads, sha256: str | None, intent: IntendedUse | None = None) -> None:
        downloads.tree(is_repository_file)

    def describe_fetched(self, directory: Path) -> ModelDescription:
        return self.describe_local(directory, None)

    def describe_local(self, path: Path, sha256: str | None) -> ModelDescription:
        from enginefleet.engine.model_repository.source.contents import read_repository

        if not path.is_dir():
            raise Failure(Reason.INVALID_SPEC, f"{path} is a file, but the format triton takes a directory")
        description = ModelDescription(members=read_repository(path).members())
        if (
            size := len(description.model_dump_json(by_alias=True, exclude_none=True).encode())
        ) > _MAX_DESCRIPTION_BYTES:
            message = f"the names and versions of the models take {size} bytes to list, above {_MAX_DESCRIPTION_BYTES}"
            raise Failure(Reason.MODEL_TOO_LARGE, f"{message}: split the repository, or serve fewer versions")
        return description

    def looks_like_own(self, path: Path) -> bool:
        return path.is_dir() and any(any(path.glob(pattern)) for pattern in ("*/config.pbtxt", "*/[0-9]*/model.*"))

    def check_spec(self, spec: ModelSpec, description: ModelDescription) -> None:
        graphs = [member.name for member in description.members or [] if member.graphs]
        for name in (name for name in spec.models or {} if name not in graphs):
            message = f"{name!r} is no ONNX model of the repository, which has {', '.join(graphs) or 'none'}"
            raise FieldFailure(Reason.INVALID_SPEC, f"spec.models.{name}", message)

    def request_limit(self, revision: Revision, interface: Interface | None, speed: float | None) -> int:
        # The speed was measured for just one of the repository's models.
        return super().request_limit(revision, interface, None)

    def example_values(self, spec: ModelSpec, interface: Interface) -> Mapping[str, Sequence[float | str]]:
        texts = {tensor.name: ["Hello, world."] for tensor in interface.inputs if tensor.datatype == "BYTES"}
        return {**super().example_values(spec, interface), **texts}
