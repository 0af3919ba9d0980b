"""The source pod's init container: `python -m enginefleet.source.fetch TERMINATION_MESSAGE_PATH`."""

import logging
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

from enginefleet.api.fetch import REQUEST_VARIABLE, Fetched, FetchRequest
from enginefleet.api.problem import Scope, Stage
from enginefleet.api.termination import LastWords
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.formats import FORMATS
from enginefleet.source.base import Context
from enginefleet.source.download import Downloader, Tally
from enginefleet.source.errors import as_failure
from enginefleet.source.guard import Guard
from enginefleet.source.redaction import redact
from enginefleet.source.samples import fetch_samples
from enginefleet.source.settings import Settings, network_environment, proxies, read_settings
from enginefleet.transfer.identity import create_identity
from enginefleet.transfer.offer import ADDRESS_VARIABLE
from enginefleet.transfer.progress import serving_progress
from enginefleet.transfer.tree import file_digests, joint_digest, tree_bytes

TERMINATION_MESSAGE_BYTES = 4096


def fetch(request: FetchRequest, tally: Tally | None = None) -> Fetched:
    """Fill `request.directory`, or leave it empty and raise a Failure that holds no credentials."""
    settings = read_settings(request)
    directory = Path(request.directory)
    try:
        _empty(directory)  # A restarted container finds what the last one left.
        return _fetch(request, settings, directory, tally or Tally())
    except Exception as error:
        failure = as_failure(error)
    if directory.is_dir():
        _empty(directory)
    raise Failure(failure.reason, redact(failure.message, [request.uri, request.samples_uri or ""], settings))


def _fetch(request: FetchRequest, settings: Settings, directory: Path, tally: Tally) -> Fetched:
    guard = Guard(request.policy, proxies(settings.administrator), proxies(settings.tenant))
    model_format = FORMATS[request.format]
    context = Context(request.replace(uri=model_format.entry_uri(request.uri)), settings, guard)
    with network_environment(settings, request.ca_bundle), guard.watching():
        downloader = Downloader(context, directory, tally)
        model_format.collect(downloader, request.sha256)
        if request.samples_uri:
            fetch_samples(request.samples_uri, context, directory, tally)
    description = model_format.describe_fetched(directory)
    digests = file_digests(directory)
    digest = joint_digest(digests)
    if request.samples_uri:
        del digests[SAMPLES_FILE]
        description = description.replace(model_digest=joint_digest(digests))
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
