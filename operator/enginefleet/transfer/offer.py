"""The main container of a source pod: `python -m enginefleet.transfer.offer DIRECTORY IDENTITY TOKEN_HASH_FILE`."""

import os
import signal
import sys
from pathlib import Path

from enginefleet.api.tokens import matches
from enginefleet.transfer.server import PORT, PathResolver, TransferServer, UnknownTokenError

ADDRESS_VARIABLE = "POD_IP"
MODEL_PATH, SAMPLES_PATH = "/source", "/samples"


def samples_beside(directory: Path) -> Path:
    """Returns the directory in which a source pod keeps the validation samples of the model in `directory`."""
    return directory.with_name(f"{directory.name}.samples")


def source_resolver(directory: Path, hash_file: Path) -> PathResolver:
    """Returns a resolver that serves the model or its samples to whoever has the token."""

    def lookup(path: str, token: str) -> Path:
        # Read at each request, since the kubelet rewrites it when the tokens are rotated.
        if not matches(token, hash_file.read_text().strip()):
            raise UnknownTokenError
        return samples_beside(directory) if path == SAMPLES_PATH else directory

    return lookup


def main() -> None:
    directory, identity, hash_file = map(Path, sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 ignores signals that it does not handle
    TransferServer(os.environ[ADDRESS_VARIABLE], PORT, identity, source_resolver(directory, hash_file)).serve_forever()


if __name__ == "__main__":
    main()
