"""All that the scenarios need from outside, which must come first: the cluster's network has no route out.

`python -m e2e.supplies` gets it ahead of time, while other tests run.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from e2e.cluster import toolchain
from e2e.cluster.base import Cluster
from e2e.cluster.provider import get_cluster
from e2e.cluster.requirements import NoProviderError
from e2e.cluster.shell import in_parallel
from e2e.images import product
from e2e.images.product import Images
from e2e.models import checkpoints, minilm
from e2e.simulation.bases import OLD_TENSORRT_VERSION, triton_image
from tests.servers.registry import registry_binary
from tests.servers.s3 import minio_binary


@dataclass(frozen=True)
class Supplies:
    plain: Images
    upgraded: Images
    llm: Images
    old: Images
    """A TensorRT that still serves Volta."""

    @property
    def images(self) -> list[str]:
        return sorted({*self.plain.all, *self.upgraded.all, *self.llm.all, *self.old.all})


def plain_images(cluster: Cluster) -> Images:
    """The bases are unpacked for the nodes while the builder is still being built."""

    def unpack_early() -> None:
        cluster.prepare()
        for image in (triton_image, product.operator_image):
            cluster.prepare([image()])

    return in_parallel(product.build, unpack_early)[0]


def gather(cluster: Cluster) -> Supplies:
    prometheus = partial(toolchain.binary, "prometheus")
    downloads = (minilm.files, checkpoints.smollm, minio_binary, registry_binary, prometheus)
    old = partial(product.build_next, OLD_TENSORRT_VERSION)
    builds = (partial(plain_images, cluster), product.build_next, product.build_llm, old)
    return Supplies(*in_parallel(*builds, *downloads)[: len(builds)])


if __name__ == "__main__":
    with suppress(NoProviderError):  # the scenarios say what is missing
        provider = get_cluster("e2e")
        provider.prepare(gather(provider).images)
