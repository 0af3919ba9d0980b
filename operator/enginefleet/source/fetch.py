"""The source pod's init container: `python -m enginefleet.source.fetch TERMINATION_MESSAGE_PATH`."""

import logging
import os
import shutil
import sys
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from pathlib import Path

from enginefleet.api.fetch import REQUEST_VARIABLE, TERMINATION_MESSAGE_BYTES, Fetched, FetchRequest
from enginefleet.api.problem import Scope, Stage
from enginefleet.api.termination import LastWords
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.formats import FORMATS
from enginefleet.source.base import Context
from enginefleet.source.download import Downloader
from enginefleet.source.errors import as_failure
from enginefleet.source.guard import Guard
from enginefleet.source.redaction import redact
from enginefleet.source.samples import fetch_samples
from enginefleet.source.saving import Saver, Tally
from enginefleet.source.schemes import canonical_uri
from enginefleet.source.settings import Settings, network_environment, proxies, read_settings
from enginefleet.source.sink import ATTEMPTS
from enginefleet.transfer.identity import create_identity
from enginefleet.transfer.offer import ADDRESS_VARIABLE
from enginefleet.transfer.progress import serving_progress
from enginefleet.transfer.tree import joint_digest, tree_bytes

_WORTH_KEEPING = (Reason.SOURCE_UNAVAILABLE, Reason.SOURCE_TOO_SLOW)  # finished files, for the container's next run
_SIGNS_OF_A_CUT = (
    Reason.CORRUPT_ONNX,
    Reason.MISSING_EXTERNAL_DATA,
    Reason.CORRUPT_CHECKPOINT,
    Reason.INVALID_SAMPLES,
    Reason.CHECKSUM_MISMATCH,
    Reason.SOURCE_CHANGED,
)


def fetch(request: FetchRequest, tally: Tally | None = None) -> Fetched:
    """Fill `request.directory`, or leave it empty and raise a Failure that holds no credentials."""
    settings = read_settings(request)
    directory = Path(request.directory)
    scratch = directory.with_name(f"{directory.name}.partial")
    try:
        fetched = _fetch_whole(request, settings, scratch, tally or Tally())
        shutil.rmtree(scratch)
        return fetched
    except Exception as error:
        failure = as_failure(error)
    if directory.is_dir():
        _empty(directory)
    if failure.reason not in _WORTH_KEEPING:
        shutil.rmtree(scratch, ignore_errors=True)
    raise Failure(failure.reason, redact(failure.message, [request.uri, request.samples_uri or ""], settings))


def _fetch_whole(request: FetchRequest, settings: Settings, scratch: Path, tally: Tally) -> Fetched:
    """A reply that states no size looks whole wherever it is cut, so only its content can raise the doubt."""
    arrivals = []
    while True:
        _empty(Path(request.directory))  # A restarted container finds what the last one left.
        tally.sinks = []
        try:
            return _fetch(request, settings, Saver(request.policy, scratch, tally))
        except Failure as failure:
            if failure.reason not in _SIGNS_OF_A_CUT or not (sizes := tally.unmeasured()):
                raise
            arrivals.append(sizes)
            if len(arrivals) < ATTEMPTS:
                continue
            if arrivals[-2] == sizes:
                raise
            message = f"the source states no size, and each of {ATTEMPTS} downloads broke off: {failure.message}"
            raise Failure(Reason.SOURCE_UNAVAILABLE, message) from failure


def _fetch(request: FetchRequest, settings: Settings, saver: Saver) -> Fetched:
    guard = Guard(request.policy, proxies(settings.administrator), proxies(settings.tenant))
    model_format, directory = FORMATS[request.format], Path(request.directory)
    context = Context(request.replace(uri=model_format.entry_uri(canonical_uri(request.uri))), settings, guard, saver)
    with network_environment(settings, request.ca_bundle), guard.watching():
        downloader = Downloader(context, directory)
        model_format.collect(downloader, request.sha256, request.intent)
        if request.samples_uri:
            fetch_samples(request.samples_uri, context, directory)
    description = model_format.describe_fetched(directory)
    digests = saver.digests(directory)
    if request.digest == _without(digests, model_format.late_files):
        for name in digests.keys() & model_format.late_files:
            (directory / name).unlink()
            del digests[name]
    digest = joint_digest(digests)
    if (of_model := _without(digests, [SAMPLES_FILE, *model_format.late_files])) != digest:
        description = description.replace(model_digest=of_model)
    if (expected := request.expected_digest) and expected.lower() not in (digest, _without(digests, [SAMPLES_FILE])):
        raise Failure(Reason.CHECKSUM_MISMATCH, f"the files have the digest {digest}, not spec.digest, {expected}")
    if request.digest not in (None, digest):
        raise Failure(Reason.SOURCE_CHANGED, f"the source has the digest {digest}, not {request.digest}")
    certificate = create_identity(Path(request.identity)) if request.identity else ""
    return Fetched(
        digest=digest,
        version=downloader.version,
        size_bytes=tree_bytes(directory),
        certificate=certificate,
        **dict(description),
    )


def _without(digests: Mapping[str, str], names: Collection[str]) -> str:
    return joint_digest({name: digest for name, digest in digests.items() if name not in names})


def _empty(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def termination_message(fetched: Fetched) -> bytes:
    forms = (fetched, fetched.replace(inputs=None), fetched.replace(inputs=None, version=None))
    messages = (form.model_dump_json(by_alias=True, exclude_none=True).encode() for form in forms)
    return next(message for message in messages if len(message) <= TERMINATION_MESSAGE_BYTES)


def last_words(failure: Failure) -> LastWords:
    message = failure.message.encode(errors="replace").decode()  # a file's name need not be text
    return LastWords(
        stage=Stage.FETCH,
        scope=Scope.NODE if failure.reason is Reason.DISK_FULL else Scope.MODEL,
        reason=failure.reason,
        message=message,
        evidence=[f"enginefleet: {failure.reason}: {message}"],
    )


def main(message_path: Path) -> int:
    logging.disable()  # The libraries' warnings quote whole URLs.
    tally, address = Tally(), os.environ.get(ADDRESS_VARIABLE)
    try:
        with serving_progress(address, tally.progress) if address else nullcontext():
            fetched = fetch(FetchRequest.model_validate_json(os.environ[REQUEST_VARIABLE]), tally)
    except Failure as failure:
        print(f"enginefleet: {failure}", file=sys.stderr)
        message_path.write_text(last_words(failure).line(), encoding="utf-8")
        return 1
    print(f"fetched {fetched.size_bytes} bytes with the digest {fetched.digest}")
    message_path.write_bytes(termination_message(fetched))
    return 0


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # the offer would wait for the libraries to unload, and for a download that was given up
