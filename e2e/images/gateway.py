"""The image of a real Gateway API implementation: conda-forge's Traefik."""

import shutil

from e2e.cluster import toolchain
from e2e.cluster.image_builder import ensure_from
from e2e.cluster.shell import digest
from e2e.simulation.debian import debian_image


def gateway_image() -> str:
    program = toolchain.binary("traefik")
    dockerfile = f'FROM {debian_image()}\nCOPY traefik /\nENTRYPOINT ["/traefik"]\n'
    return ensure_from("traefik", digest(dockerfile, str(program)), dockerfile, lambda to: shutil.copy(program, to))
