"""What the operator asks of a source pod, and what the pod answers."""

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
    """What is fetched, pinned and cached apart."""

    MODEL = "model"
    SAMPLES = "samples"


class SourcePolicy(Schema):
    """The administrator's limits on where models come from."""

    schemes: list[str] = []
    """Empty allows every scheme."""
    hosts: list[str] = []
    """Glob patterns for the hosts that may be contacted, after redirects too. Empty allows every host."""
    allow_local_addresses: bool = False
    """Whether loopback and link-local addresses may be sources."""
    max_size_gib: int = 200


class ModelDescription(Schema):
    """What a model's files say of it, so that its spec is checked before any GPU is used."""

    inputs: list[Tensor] | None = None
    """An ONNX graph's inputs, unless there are too many to report."""
    checkpoint: Checkpoint | None = None
    """A language model's configuration."""
    members: list[RepositoryModel] | None = None
    """A Triton repository's models."""
    model_digest: str | None = None
    """Set for a model with validation samples or a chat template: the digest of its files without those."""


class IntendedUse(Schema):
    """What a checkpoint is wanted for, so that it can be refused before its weights are downloaded."""

    options: LlmOptions = LlmOptions()
    protocol: ProtocolName = "triton"
    runtimes: list[Runtime] = []


class FetchRequest(Schema):
    uri: str
    format: str = "onnx"
    sha256: str | None = None
    expected_digest: str | None = None
    """`spec.digest`."""
    intent: IntendedUse | None = None
    samples_uri: str | None = None
    parts: list[SourcePart] = list(SourcePart)
    """What to download. The nodes have the rest."""
    inputs: list[Tensor] | None = None
    """The pinned graph's, for samples that are fetched without it."""
    samples_digest: str | None = None
    """Set once the samples are pinned."""
    digest: str | None = None
    """Set when the source is fetched again: the tree digest that was pinned."""
    version: str | None = None
    """Set when the source is fetched again: the commit or object version that was pinned."""
    directory: str
    """Receives the model's files, and nothing else."""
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
    """Where the claim of a `pvc://` URI is mounted."""
    samples_claim_directory: str | None = None
    """Where the claim of a `pvc://` URI of samples is mounted, if it is not the model's."""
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
    """The fetcher's termination message, of which the kubelet keeps 4,096 bytes."""

    digest: str
    """Empty where only the samples were asked for."""
    sha256: str | None = None
    """Where weights lie beside the ONNX file: the checksum of that file alone."""
    version: str | None = None
    size_bytes: int
    samples: FetchedSamples | None = None
    certificate: str = ""
    """The SHA-256 of the certificate with which the pod offers the files."""


class PinOrigin(Schema):
    """What a pin was made for. These are hashes, since a URI may hold a password."""

    uri: str
    """A hash of the URI."""
    refetch: str = ""
    """A hash of the model's `enginefleet.dev/refetch` annotation."""
    checksums: str = ""
    """A hash of `sha256` and `digest`."""

    def holds_for(self, wanted: "PinOrigin") -> bool:
        """Whether `wanted` asks for no new download. Taking the annotation `refetch` away asks for none."""
        return self.uri == wanted.uri and wanted.refetch in ("", self.refetch)


class PinnedSamples(Schema):
    origin: PinOrigin
    """What was resolved."""
    digest: str | None = None
    """The SHA-256 of the file. Absent where 0.2.0 pinned it as one of the model's files."""
    size_bytes: int = 0
    """The size of the file."""


class PinnedSource(ModelDescription):
    request: str
    """A hash of the fields that were resolved."""
    origin: PinOrigin | None = None
    """Those of them that concern the model."""
    digest: str
    """The SHA-256 of the file, or of the list of files where there are several."""
    sha256: str | None = None
    """Where weights lie beside the ONNX file: the SHA-256 of that file alone."""
    version: str | None = None
    """The commit or object version that was read, where the source has one."""
    size_bytes: int = 0
    """The size of all files."""
    samples: PinnedSamples | None = None
    """The bytes that `validation.samplesUri` resolved to."""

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
