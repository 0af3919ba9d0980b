"""All that the scenarios need from outside, which must come first: the cluster's network has no route out.

`python -m e2e.supplies` gets it ahead of time, while other tests run.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from e2e import checkpoints, images, minilm
from e2e.cluster import toolchain
from e2e.cluster.base import Cluster
from e2e.cluster.provider import NoProviderError, get_cluster
from e2e.cluster.shell import in_parallel
from e2e.images import Images
from tests.servers.s3 import minio_binary


@dataclass(frozen=True)
class Supplies:
    plain: Images
    upgraded: Images
    llm: Images

    @property
    def images(self) -> list[str]:
        return sorted({*self.plain.all, *self.upgraded.all, *self.llm.all})


def gather(cluster: Cluster) -> Supplies:
    prometheus = partial(toolchain.binary, "prometheus")
    downloads = (cluster.prepare, minilm.files, checkpoints.smollm, minio_binary, prometheus)
    return Supplies(*in_parallel(images.build, images.build_next, images.build_llm, *downloads)[:3])


if __name__ == "__main__":
    with suppress(NoProviderError):  # the scenarios say what is missing
        provider = get_cluster("e2e")
        provider.prepare(gather(provider).images)
