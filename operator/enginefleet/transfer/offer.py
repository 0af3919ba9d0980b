"""The main container of a source pod: `python -m enginefleet.transfer.offer DIRECTORY IDENTITY`."""

import hmac
import os
import signal
import sys
from pathlib import Path

from enginefleet.transfer.server import PORT, TransferServer

TOKEN_VARIABLE = "ENGINEFLEET_TOKEN"
ADDRESS_VARIABLE = "POD_IP"


def main() -> None:
    directory, identity = map(Path, sys.argv[1:])
    secret = os.environb[TOKEN_VARIABLE.encode()]

    def lookup(_: str, token: str) -> Path | None:
        return directory if hmac.compare_digest(token.encode(), secret) else None

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 ignores signals that it does not handle
    TransferServer(os.environ[ADDRESS_VARIABLE], PORT, identity, lookup).serve_forever()


if __name__ == "__main__":
    main()
