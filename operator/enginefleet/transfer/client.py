"""Download a directory from the server that an offer names, and from no impostor."""

from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

import urllib3
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from enginefleet.api.gpunode import Offer
from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.cancellation import MIN_WINDOW_BYTES, CancelCheck, RateMonitor, never_cancel, run_cancellable
from enginefleet.transfer.server import TOKEN_HEADER
from enginefleet.transfer.tree import DamagedTreeError, unpack


class TokenRefused(Failure):
    """The server does not know the offer's token, which passes if the tokens are being rotated."""


class _PacedReader:
    def __init__(self, response: urllib3.BaseHTTPResponse, pace: RateMonitor, check: CancelCheck) -> None:
        self._response, self._pace, self._check = response, pace, check

    def read(self, _: int) -> bytes:
        """Less than tarfile asks for, which it allows."""
        self._check()
        chunk = self._response.read(MIN_WINDOW_BYTES)
        self._pace.count(len(chunk))
        return chunk


def download(
    offer: Offer,
    directory: Path,
    limit_bytes: int,
    check: CancelCheck = never_cancel,
    before_file: Callable[[int], None] | None = None,
) -> dict[str, str]:
    """Returns the files' digests. A local fault, or what `check` and `before_file` raise, passes through as it is."""
    pace = RateMonitor(offer.url)

    def check_both() -> None:
        check()
        pace.check()

    def receive(response: urllib3.BaseHTTPResponse) -> dict[str, str]:
        stream = cast(IO[bytes], _PacedReader(response, pace, check_both))
        return unpack(stream, directory, offer.digest, limit_bytes, check_both, before_file)

    return run_cancellable(lambda: _request(offer, receive), check_both)


def _request(offer: Offer, receive: Callable[[urllib3.BaseHTTPResponse], dict[str, str]]) -> dict[str, str]:
    if not offer.certificate:  # urllib3 would take that to mean any certificate
        raise Failure(Reason.SOURCE_UNAVAILABLE, f"the offer of {offer.url} names no certificate")
    pool = urllib3.PoolManager(
        cert_reqs="CERT_NONE",
        assert_fingerprint=offer.certificate,
        retries=False,
        timeout=urllib3.Timeout(connect=3, read=30),
    )
    try:
        with (
            pool,
            _get(pool, offer) as response,
        ):
            if response.status == 404 and "Retry-After" in response.headers:
                raise TokenRefused(Reason.SOURCE_UNAVAILABLE, f"{offer.url} answered 404: it does not know the token")
            if response.status != 200:
                raise Failure(Reason.SOURCE_UNAVAILABLE, f"{offer.url} answered {response.status}")
            return receive(response)
    except (urllib3.exceptions.HTTPError, DamagedTreeError) as error:
        raise Failure(Reason.SOURCE_UNAVAILABLE, f"copying from {offer.url} failed: {error}") from error


# A source pod is offered the moment it runs, a little before it listens. A refusal is one of these errors too.
@retry(
    retry=retry_if_exception_type(urllib3.exceptions.ConnectTimeoutError),
    stop=stop_after_delay(5),
    wait=wait_fixed(0.05),
    reraise=True,
)
def _get(pool: urllib3.PoolManager, offer: Offer) -> urllib3.BaseHTTPResponse:
    return pool.request("GET", offer.url, headers={TOKEN_HEADER: offer.token}, preload_content=False, redirect=False)
