"""Builds the repository's own Dockerfile over simulated bases. An image's tag is a hash of its inputs."""

from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path

from e2e.cluster import image_builder
from e2e.cluster.shell import REPOSITORY, cached, digest, in_parallel, run
from e2e.images.router import router_image
from e2e.simulation import llm_bases
from e2e.simulation.bases import NEXT_TENSORRT_VERSION, builder_base, python_image, triton_image

_SOURCES = ("Dockerfile", ".dockerignore", "pyproject.toml", "constraints.txt", "README.md", "operator")


@dataclass(frozen=True)
class Images:
    operator: str
    builder: str
    triton: str
    router: str = field(default_factory=router_image)

    @property
    def all(self) -> tuple[str, ...]:
        return astuple(self)


def build() -> Images:
    operator, builder, router = in_parallel(operator_image, builder_image, router_image)
    return Images(operator, builder, triton_image(), router)


def build_next(version: str = NEXT_TENSORRT_VERSION) -> Images:
    """The runtime to upgrade to, or one with another TensorRT."""
    plain = build()
    builder = _builder_over(builder_base(version, plain.builder))
    return Images(plain.operator, builder, triton_image(version))


def build_llm(version: str = llm_bases.ENGINE_VERSION) -> Images:
    """A TensorRT-LLM runtime: `llm_bases.ENGINE_VERSION` builds engines, and `LLM_API_VERSION` does not."""
    plain = build()
    base, triton = in_parallel(
        partial(llm_bases.builder_base, version, plain.builder), partial(llm_bases.triton_image, version, plain.triton)
    )
    return Images(plain.operator, _builder_over(base), triton)


def build_release(commit: str) -> tuple[Path, Images]:
    """An earlier release's files and images. Triton's image is today's, as an upgrade leaves it alone."""

    def unpack(directory: Path) -> None:
        run("git", "-C", REPOSITORY, "archive", f"--output={directory / 'release.tar'}", commit)
        run("tar", "--extract", "--file", directory / "release.tar", "--directory", directory)

    checkout = cached("release", commit, unpack)
    operator, builder = in_parallel(
        partial(operator_image, checkout), lambda: _builder_over(triton_image(checkout=checkout), checkout)
    )
    return checkout, Images(operator, builder, triton_image())


def operator_image(checkout: Path = REPOSITORY) -> str:
    # Not this target's base, but a builder may look up every FROM in the file.
    return _target("operator", checkout, PYTHON_IMAGE=python_image(checkout), TRITON_IMAGE="scratch")


def builder_image(**build_arguments: str) -> str:
    return _builder_over(triton_image(), REPOSITORY, **build_arguments)


def _builder_over(base: str, checkout: Path = REPOSITORY, **build_arguments: str) -> str:
    return _target("builder", checkout, PYTHON_IMAGE=python_image(checkout), TRITON_IMAGE=base, **build_arguments)


def _target(target: str, checkout: Path, **arguments: str) -> str:
    return image_builder.ensure(
        f"enginefleet-{target}",
        digest(repr(arguments), *(checkout / name for name in _SOURCES)),
        lambda image: image_builder.build(image, checkout, target, arguments),
    )
