"""Downloads a directory from the server that an offer names, which must have the offer's certificate."""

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
    """The server does not know the offer's token. This is transient while tokens are being rotated."""


class _RateMonitoredReader:
    def __init__(self, response: urllib3.BaseHTTPResponse, rate: RateMonitor, check: CancelCheck) -> None:
        self._response, self._rate, self._check = response, rate, check

    def read(self, _: int) -> bytes:
        """Reads one small chunk. That is less than tarfile asks for, which it allows."""
        self._check()
        chunk = self._response.read(MIN_WINDOW_BYTES)
        self._rate.count(len(chunk))
        return chunk


def download(
    offer: Offer,
    directory: Path,
    limit_bytes: int,
    check: CancelCheck = never_cancel,
    before_file: Callable[[int], None] | None = None,
) -> dict[str, str]:
    """Downloads an offer into `directory`, and returns the files' digests.

    A local error, or one that `check` or `before_file` raises, passes through unchanged.
    """
    rate = RateMonitor(offer.url)

    def check_both() -> None:
        check()
        rate.check()

    def receive(response: urllib3.BaseHTTPResponse) -> dict[str, str]:
        stream = cast(IO[bytes], _RateMonitoredReader(response, rate, check_both))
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
        with pool, _get(pool, offer) as response:
            if response.status == 404 and "Retry-After" in response.headers:
                raise TokenRefused(Reason.SOURCE_UNAVAILABLE, f"{offer.url} answered 404: it does not know the token")
            if response.status != 200:
                raise Failure(Reason.SOURCE_UNAVAILABLE, f"{offer.url} answered {response.status}")
            return receive(response)
    except (urllib3.exceptions.HTTPError, DamagedTreeError) as error:
        raise Failure(Reason.SOURCE_UNAVAILABLE, f"copying from {offer.url} failed: {error}") from error


# A source pod is offered the moment it runs, a little before it listens. urllib3 raises this for a refusal too.
@retry(
    retry=retry_if_exception_type(urllib3.exceptions.ConnectTimeoutError),
    stop=stop_after_delay(5),
    wait=wait_fixed(0.05),
    reraise=True,
)
def _get(pool: urllib3.PoolManager, offer: Offer) -> urllib3.BaseHTTPResponse:
    return pool.request("GET", offer.url, headers={TOKEN_HEADER: offer.token}, preload_content=False, redirect=False)
