"""The request that the operator gives a source pod, the pod's result, and the pins that are made from it."""

from enum import StrEnum

from enginefleet.api.interface import Tensor
from enginefleet.api.protocols import ProtocolName
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Schema
from enginefleet.api.spec.llm import Checkpoint, LlmOptions
from enginefleet.api.spec.repository import RepositoryModel

REQUEST_VARIABLE = "ENGINEFLEET_FETCH"
TERMINATION_MESSAGE_BYTES = 4096


class SourcePart(StrEnum):
    """The parts of a source, each of which is fetched, pinned and cached by itself."""

    MODEL = "model"
    SAMPLES = "samples"


class SourcePolicy(Schema):
    """The administrator's limits on where models come from."""

    schemes: list[str] = []
    """The URI schemes that are allowed. Empty allows all."""
    hosts: list[str] = []
    """Glob patterns for the hosts that may be contacted, after redirects too. Empty allows every host."""
    allow_local_addresses: bool = False
    """Whether loopback and link-local addresses may be sources."""
    max_size_gib: int = 200


class ModelDescription(Schema):
    """What was read from a model's files, so that its spec can be checked before any GPU is used."""

    inputs: list[Tensor] | None = None
    """The inputs of an ONNX graph, unless there are too many to report."""
    checkpoint: Checkpoint | None = None
    """The configuration of a language model."""
    members: list[RepositoryModel] | None = None
    """The models of a Triton repository."""
    model_digest: str | None = None
    """The digest of the model's files without its validation samples or its chat template, if it has either."""


class IntendedUse(Schema):
    """How a checkpoint will be served, so that it can be refused before its weights are downloaded."""

    options: LlmOptions = LlmOptions()
    protocol: ProtocolName = "triton"
    runtimes: list[Runtime] = []


class FetchRequest(Schema):
    """What a source pod is to download. The operator passes it as JSON in `REQUEST_VARIABLE`."""

    uri: str
    format: str = "onnx"
    sha256: str | None = None
    expected_digest: str | None = None
    """The spec's `digest`."""
    intent: IntendedUse | None = None
    samples_uri: str | None = None
    parts: list[SourcePart] = list(SourcePart)
    """The parts to download. The nodes already have the others."""
    inputs: list[Tensor] | None = None
    """The inputs of the pinned graph, to check samples that are fetched without it."""
    samples_digest: str | None = None
    """The digest of the samples, once they are pinned."""
    digest: str | None = None
    """The pinned digest of the model's files, when they are fetched again."""
    version: str | None = None
    """The pinned commit or object version, when the files are fetched again."""
    directory: str
    """The directory that receives the model's files, and nothing else."""
    identity: str | None = None
    """Where to write the TLS identity with which the pod then offers the files."""
    secret_directory: str | None = None
    """Where `secretName` is mounted, one file for each key."""
    secret_name: str | None = None
    token_directory: str | None = None
    """Where the service account's token is mounted, with which the pod asks for that Secret's annotations."""
    pull_secret_directories: list[str] = []
    """Where `imagePullSecrets` are mounted, for an `oci://` URI."""
    claim_directory: str | None = None
    """Where the PVC of a `pvc://` URI is mounted."""
    samples_claim_directory: str | None = None
    """Where the PVC of the samples' `pvc://` URI is mounted."""
    ca_bundle: str | None = None
    """The administrator's extra certificate authorities, in PEM."""
    policy: SourcePolicy = SourcePolicy()


class FetchProgress(Schema):
    received_bytes: int = 0
    """What has been downloaded so far."""
    expected_bytes: int | None = None
    """The size of the files begun so far, where the source states it."""


class FetchedSamples(Schema):
    digest: str
    size_bytes: int


class FetchResult(ModelDescription):
    """The termination message of a successful fetch, of which the kubelet keeps 4,096 bytes."""

    digest: str
    """The digest of the model's files. It is empty if only the samples were asked for."""
    sha256: str | None = None
    """The SHA-256 of the ONNX file alone, if it has weights beside it."""
    version: str | None = None
    size_bytes: int
    samples: FetchedSamples | None = None
    certificate: str = ""
    """The SHA-256 of the certificate with which the pod offers the files."""


class PinOrigin(Schema):
    """The parts of the spec that a pin was made for. They are hashed, since a URI may hold a password."""

    uri: str
    """A hash of the URI."""
    refetch: str = ""
    """A hash of the model's `enginefleet.dev/refetch` annotation."""
    checksums: str = ""
    """A hash of `sha256` and `digest`."""

    def holds_for(self, wanted: "PinOrigin") -> bool:
        """Whether `wanted` needs no new download. Removing the annotation `refetch` needs none."""
        return self.uri == wanted.uri and wanted.refetch in ("", self.refetch)


class PinnedSamples(Schema):
    origin: PinOrigin
    """Hashes of the URI and the annotation that the samples were pinned for."""
    digest: str | None = None
    """The SHA-256 of the file. It is absent where 0.2.0 pinned the samples as one of the model's files."""
    size_bytes: int = 0
    """The size of the file."""


class PinnedSource(ModelDescription):
    """A pin: the record of the bytes that a model's URI gave."""

    request: str
    """A hash of all the spec's fields that bear on the model's files and its samples."""
    origin: PinOrigin | None = None
    """Hashes of the URI, the annotation and the checksums that the model's files were pinned for."""
    digest: str
    """The SHA-256 of the file, or of the list of files where there are several."""
    sha256: str | None = None
    """The SHA-256 of the ONNX file alone, if it has weights beside it."""
    version: str | None = None
    """The commit or object version that was read, where the source has one."""
    size_bytes: int = 0
    """The size of all files."""
    samples: PinnedSamples | None = None
    """The pin of the file at `validation.samplesUri`."""

    @property
    def format(self) -> str:
        return "tensorrt-llm" if self.checkpoint else "triton" if self.members else "onnx"

    @property
    def includes_samples(self) -> bool:
        """Whether `digest` covers a file of samples too, as in a pin that 0.2.0 made."""
        return self.format == "onnx" and self.model_digest not in (None, self.digest)

    @property
    def own_digest(self) -> str:
        """The digest of the model's own files: what `spec.digest` takes, and what a fetch reports."""
        return self.model_digest if self.model_digest and self.includes_samples else self.digest

    @property
    def samples_digest(self) -> str | None:
        return self.samples.digest if self.samples else None
