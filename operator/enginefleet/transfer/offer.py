"""The main container of a source pod: `python -m enginefleet.transfer.offer DIRECTORY IDENTITY`."""

import hmac
import os
import signal
import sys
from pathlib import Path

from enginefleet.transfer.server import PORT, TransferServer

TOKEN_VARIABLE = "ENGINEFLEET_TOKEN"
ADDRESS_VARIABLE = "POD_IP"
MODEL_PATH, SAMPLES_PATH = "/source", "/samples"


def samples_beside(directory: Path) -> Path:
    """Where a source pod keeps the validation samples of the model in `directory`."""
    return directory.with_name(f"{directory.name}.samples")


def main() -> None:
    directory, identity = map(Path, sys.argv[1:])
    secret = os.environb[TOKEN_VARIABLE.encode()]

    def lookup(path: str, token: str) -> Path | None:
        files = samples_beside(directory) if path == SAMPLES_PATH else directory
        return files if hmac.compare_digest(token.encode(), secret) else None

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 ignores signals that it does not handle
    TransferServer(os.environ[ADDRESS_VARIABLE], PORT, identity, lookup).serve_forever()


if __name__ == "__main__":
    main()
