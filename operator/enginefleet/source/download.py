"""Brings an ONNX file and its external data from a source into a directory."""

from pathlib import Path, PurePosixPath

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential, wait_random

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.graph import LARGEST_GRAPH_BYTES, external_files, read_graph
from enginefleet.engine.task import MODEL_FILE
from enginefleet.source.base import Context, Sink, Source
from enginefleet.source.errors import Interruption
from enginefleet.source.schemes import open_source
from enginefleet.transfer.tree import file_digest


def download_model(context: Context, directory: Path) -> str | None:
    """Returns the version to pin."""
    request = context.request
    source = open_source(context)
    model = directory / MODEL_FILE
    room = request.policy.max_size_gib << 30
    limit = f"the cluster's limit of {request.policy.max_size_gib} GiB a model (source.policy.maxSizeGib)"
    graph_limit = min((room, limit), (LARGEST_GRAPH_BYTES, "the ONNX format's limit of 2 GiB"))
    try:
        room -= _save(source, None, model, *graph_limit)
    except Failure as failure:
        lost = failure.reason in (Reason.SOURCE_NOT_FOUND, Reason.SOURCE_UNAUTHORIZED)
        if not (lost and request.version and request.digest):
            raise
        # Old versions expire, and reading one takes a permission of its own. The digest judges the newest.
        source.version = None
        room -= _save(source, None, model, *graph_limit)
    if request.sha256 and (found := file_digest(model)) != request.sha256.lower():
        raise Failure(Reason.CHECKSUM_MISMATCH, f"the ONNX file has the SHA-256 {found}, not {request.sha256.lower()}")
    for location in _weights_files(model):
        try:
            room -= _save(source, location, directory / location, room, limit)
        except Failure as failure:
            if failure.reason is not Reason.SOURCE_NOT_FOUND:
                raise
            raise Failure(
                Reason.MISSING_EXTERNAL_DATA,
                f"the weights file {location!r} is not beside the model: {failure.message}",
            ) from failure
    return source.version


def _weights_files(model: Path) -> list[str]:
    locations = list(external_files(read_graph(model)))
    files = {MODEL_FILE, *locations}
    for location in locations:
        if location == MODEL_FILE or not files.isdisjoint(map(str, PurePosixPath(location).parents)):
            raise Failure(
                Reason.UNSAFE_EXTERNAL_DATA,
                f"the weights file {location!r} would take the place of {MODEL_FILE} or of other weights",
            )
    return locations


def _save(source: Source, sibling: str | None, path: Path, limit_bytes: int, limit: str) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        sink = Sink(file, limit_bytes, limit)
        _fill(sink, source, sibling)
    return sink.written


# Briefly: the kubelet restarts the container afterwards, with a longer back-off.
@retry(
    retry=retry_if_exception_type(Interruption),
    stop=stop_after_attempt(4),
    wait=wait_exponential(0.5) + wait_random(0, 0.5),
    reraise=True,
)
def _fill(sink: Sink, source: Source, sibling: str | None) -> None:
    source.download(sibling, sink)
    if sink.announced not in (None, sink.written):
        raise Interruption(
            Reason.SOURCE_UNAVAILABLE,
            f"{sibling or 'the ONNX file'} arrived with {sink.written} bytes, not {sink.announced}",
        )
