"""Parses oci://[REGISTRY/]REPOSITORY[:TAG][@DIGEST][/PATH] as a container runtime parses an image's name."""

import re
from dataclasses import dataclass

from enginefleet.diagnosis import Failure, Reason

DOCKER_HUB = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}"
_NAME = r"[a-z0-9][a-z0-9._-]*"
_HOST = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?|[\w-]+:\d{1,5}"
_URI = re.compile(
    rf"oci://(?:(?P<registry>{_HOST})/)?(?P<repository>{_NAME}(?:/{_NAME})*)"
    rf"(?:(?=[:@])(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{DIGEST}))?(?:/(?P<path>.*))?|/?)",
    re.ASCII,
)


@dataclass(frozen=True)
class ImageReference:
    registry: str
    repository: str
    version: str
    """The digest if the URI has one, or else the tag."""
    path: str

    @property
    def image(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if ':' in self.version else ':'}{self.version}"

    @property
    def uri(self) -> str:
        return f"oci://{self.image}/{self.path}"


def parse_reference(uri: str) -> ImageReference:
    if not (parts := _URI.fullmatch(uri)):
        message = "the URI must have the form oci://REGISTRY/REPOSITORY[:TAG][@sha256:DIGEST], in lower case"
        raise Failure(Reason.INVALID_SPEC, f"{message}; a /PATH may follow the tag or digest")
    registry, repository = (parts["registry"] or DOCKER_HUB).lower(), parts["repository"]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return ImageReference(registry, repository, parts["digest"] or parts["tag"] or "latest", parts["path"] or "")
