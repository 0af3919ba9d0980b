"""The image of a real Gateway API implementation: conda-forge's Traefik, which is one static program."""

import shutil

from e2e.cluster import toolchain
from e2e.cluster.image_builder import ensure_from
from e2e.cluster.shell import digest

_DOCKERFILE = """FROM scratch
COPY traefik /
ENTRYPOINT ["/traefik"]
"""


def gateway_image() -> str:
    program = toolchain.binary("traefik")
    return ensure_from("traefik", digest(_DOCKERFILE, str(program)), _DOCKERFILE, lambda to: shutil.copy(program, to))
