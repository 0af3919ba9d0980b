"""The source pod's init container: `python -m enginefleet.source.fetch TERMINATION_MESSAGE_PATH`."""

import logging
import os
import shutil
import sys
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from enginefleet.api.problem import Scope, Stage
from enginefleet.api.source.fetch import (
    REQUEST_VARIABLE,
    TERMINATION_MESSAGE_BYTES,
    FetchRequest,
    FetchResult,
    SourcePart,
)
from enginefleet.api.termination import TerminationMessage
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.formats import FORMATS
from enginefleet.source.base import FetchContext
from enginefleet.source.credentials.redaction import redact
from enginefleet.source.credentials.settings import FetchSettings, network_environment, proxies, read_settings
from enginefleet.source.downloader import Downloader
from enginefleet.source.errors import as_failure
from enginefleet.source.files.partial_file import ATTEMPTS
from enginefleet.source.files.saver import DownloadTracker, FileSaver
from enginefleet.source.network.guard import NetworkGuard
from enginefleet.source.not_onnx import explain_not_onnx
from enginefleet.source.samples import fetch_samples
from enginefleet.source.schemes.dispatch import canonical_uri
from enginefleet.transfer.certificate import create_certificate
from enginefleet.transfer.offer import ADDRESS_VARIABLE, samples_beside
from enginefleet.transfer.progress import serving_progress
from enginefleet.transfer.tree import joint_digest, tree_bytes

_RESUMABLE_REASONS = (Reason.SOURCE_UNAVAILABLE, Reason.SOURCE_TOO_SLOW)  # these keep finished files for a restart
_TRUNCATION_REASONS = (
    Reason.CORRUPT_ONNX,
    Reason.MISSING_EXTERNAL_DATA,
    Reason.CORRUPT_CHECKPOINT,
    Reason.INVALID_SAMPLES,
    Reason.CHECKSUM_MISMATCH,
    Reason.SOURCE_CHANGED,
)


def fetch(request: FetchRequest, tracker: DownloadTracker | None = None) -> FetchResult:
    """Downloads into `request.directory`, or leaves it empty and raises a Failure that holds no credentials."""
    settings = read_settings(request)
    directory = Path(request.directory)
    scratch = directory.with_name(f"{directory.name}.partial")
    try:
        fetched = _fetch_retrying_truncation(request, settings, scratch, tracker or DownloadTracker())
        shutil.rmtree(scratch)
        return fetched
    except Exception as error:
        failure = as_failure(error)
    if directory.is_dir():
        _empty(directory)
    if failure.reason not in _RESUMABLE_REASONS:
        shutil.rmtree(scratch, ignore_errors=True)
    raise Failure(failure.reason, redact(failure.message, [request.uri, request.samples_uri or ""], settings))


def _fetch_retrying_truncation(
    request: FetchRequest, settings: FetchSettings, scratch: Path, tracker: DownloadTracker
) -> FetchResult:
    """Fetches, and starts over if a file of unknown size looks truncated.

    A reply that states no size seems complete wherever it is cut off, so only its content can show that.
    """
    attempts = []
    while True:
        _empty(Path(request.directory))  # A restarted container finds what the last one left.
        tracker.files = []
        try:
            return _fetch(request, settings, FileSaver(request.policy, scratch, tracker))
        except Failure as failure:
            if failure.reason not in _TRUNCATION_REASONS or not (sizes := tracker.unsized_files()):
                raise
            attempts.append(sizes)
            if len(attempts) < ATTEMPTS:
                continue
            if attempts[-2] == sizes:
                raise
            message = f"the source states no size, and each of {ATTEMPTS} downloads broke off: {failure.message}"
            raise Failure(Reason.SOURCE_UNAVAILABLE, message) from failure


def _fetch(request: FetchRequest, settings: FetchSettings, saver: FileSaver) -> FetchResult:
    guard = NetworkGuard(request.policy, proxies(settings.administrator), proxies(settings.tenant))
    context, directory = FetchContext(request, settings, guard, saver), Path(request.directory)
    fetched = FetchResult(digest="", size_bytes=0)
    with network_environment(settings, request.ca_bundle), guard.watching():
        if SourcePart.MODEL in request.parts:
            fetched = _fetch_model(context, directory)
        if SourcePart.SAMPLES in request.parts and request.samples_uri:
            inputs = fetched.inputs or request.inputs
            samples = fetch_samples(request.samples_uri, context, samples_beside(directory), inputs)
            fetched = fetched.replace(samples=samples)
    if fetched.digest:
        _check_digest(request, saver.digests(directory), fetched)
    return fetched.replace(certificate=create_certificate(Path(request.identity)) if request.identity else "")


def _fetch_model(context: FetchContext, directory: Path) -> FetchResult:
    request = context.request
    model_format = FORMATS[request.format]
    entry = request.replace(uri=model_format.entry_uri(canonical_uri(request.uri)))
    downloader = Downloader(at_entry := replace(context, request=entry), directory)
    try:
        model_format.collect(downloader, request.sha256, request.intent)
    except Failure as failure:
        raise explain_not_onnx(failure, at_entry, directory) if model_format.graph_file else failure from None
    description = model_format.describe_fetched(directory)
    digests = context.saver.digests(directory)
    essential = _without(digests, model_format.late_files)
    if request.digest == essential:
        for name in digests.keys() & model_format.late_files:
            (directory / name).unlink()
            del digests[name]
    digest = joint_digest(digests)
    return FetchResult(
        digest=digest,
        sha256=digests[model_format.graph_file] if model_format.graph_file and len(digests) > 1 else None,
        version=downloader.version,
        size_bytes=tree_bytes(directory),
        **dict(description.replace(model_digest=essential if essential != digest else None)),
    )


def _check_digest(request: FetchRequest, digests: Mapping[str, str], fetched: FetchResult) -> None:
    accepted = [digest := fetched.digest]
    # A manifest may have its `digest` from a status that covered the model and its samples together.
    if samples := (fetched.samples.digest if fetched.samples else request.samples_digest):
        accepted.append(joint_digest({**digests, SAMPLES_FILE: samples}))
    if (expected := request.expected_digest) and expected.lower() not in accepted:
        raise Failure(Reason.CHECKSUM_MISMATCH, f"the files have the digest {digest}, not spec.digest, {expected}")
    if request.digest not in (None, digest):
        raise Failure(Reason.SOURCE_CHANGED, f"the source has the digest {digest}, not {request.digest}")


def _without(digests: Mapping[str, str], names: Collection[str]) -> str:
    return joint_digest({name: digest for name, digest in digests.items() if name not in names})


def _empty(directory: Path) -> None:
    shutil.rmtree(samples_beside(directory), ignore_errors=True)
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def termination_message(fetched: FetchResult) -> bytes:
    """Encodes the result for the container's termination message, dropping optional fields until it fits."""
    forms = (fetched, fetched.replace(inputs=None), fetched.replace(inputs=None, version=None))
    messages = (form.model_dump_json(by_alias=True, exclude_none=True).encode() for form in forms)
    return next(message for message in messages if len(message) <= TERMINATION_MESSAGE_BYTES)


def failure_message(failure: Failure) -> TerminationMessage:
    """Builds the container's termination message for a failed fetch."""
    message = failure.message.encode(errors="replace").decode()  # a file's name need not be text
    return TerminationMessage(
        stage=Stage.FETCH,
        scope=Scope.NODE if failure.reason is Reason.DISK_FULL else Scope.MODEL,
        reason=failure.reason,
        message=message,
        evidence=[f"enginefleet: {failure.reason}: {message}"],
    )


def main(message_path: Path) -> int:
    logging.disable()  # The libraries' warnings quote whole URLs.
    tracker, address = DownloadTracker(), os.environ.get(ADDRESS_VARIABLE)
    try:
        with serving_progress(address, tracker.progress) if address else nullcontext():
            fetched = fetch(FetchRequest.model_validate_json(os.environ[REQUEST_VARIABLE]), tracker)
    except Failure as failure:
        print(f"enginefleet: {failure}", file=sys.stderr)
        message_path.write_text(failure_message(failure).line(), encoding="utf-8")
        return 1
    print(f"fetched {fetched.size_bytes} bytes with the digest {fetched.digest}")
    message_path.write_bytes(termination_message(fetched))
    return 0


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for the libraries to unload, and for abandoned downloads
