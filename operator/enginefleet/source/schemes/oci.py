"""Downloads oci://REGISTRY/REPOSITORY[:TAG][@DIGEST][/PATH]: an artifact, or an image with the model in /models."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from enginefleet.api.names import fingerprint
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, sibling_path
from enginefleet.source.files.partial_file import AlreadyOnDisk, PartialFile, SizeLimit
from enginefleet.source.files.saver import call_with_retries
from enginefleet.source.registry.client import OciDescriptor, OciManifest, RegistryClient
from enginefleet.source.registry.layers import LayeredFiles
from enginefleet.source.registry.reference import parse_reference
from enginefleet.transfer.cancellation import RateMonitor
from enginefleet.transfer.listing import ListingEntry

_IMAGE_CONFIGS = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_TITLE, _ORAS_DIRECTORY = "org.opencontainers.image.title", "io.deis.oras.content.unpack"
_COMPRESSED = ("tar+gzip", "tar.gzip", "tar+zstd", "tar.zstd")
# ModelPack said "cnai" until July 2025.
_MODELPACK_TYPES = ("application/vnd.cncf.model.", "application/vnd.cnai.model.")
_MODELPACK_PATHS = ("org.cncf.model.filepath", "org.cnai.model.filepath")


class OciSource:
    """An image or artifact. Its archive layers are downloaded and unpacked at once, and its plain files on demand."""

    def __init__(self, context: FetchContext) -> None:
        self._reference = parse_reference(context.request.uri)
        self._registry, self._saver = RegistryClient(self._reference, context), context.saver
        self.version: str | None
        self.version, manifest = self._pinned_or_newest(context.request.version)
        if manifest.manifests:
            manifest = self._manifest(_for_linux(manifest.manifests).digest)[1]
        if not manifest.layers:
            raise Failure(Reason.UNUSABLE_IMAGE, f"{self._reference.image} has no layers")
        config = manifest.config if manifest.config and manifest.config.media_type in _IMAGE_CONFIGS else None
        in_image = config is not None and self._has_tar_layers(config, manifest.layers)
        self._root = "/models/" if config and not all(_file_name(layer, in_image) for layer in manifest.layers) else "/"
        self._files = self._unpack(manifest.layers, in_image)

    def download(self, sibling: str | None, target: PartialFile) -> None:
        name = sibling_path(self._reference.path, sibling)
        if not (file := self._files.find(name)):
            raise Failure(Reason.SOURCE_NOT_FOUND, f"{self._reference.image} has no file {self._root}{name}")
        if isinstance(file, Path):
            raise AlreadyOnDisk(file)
        self._registry.blob(file, target)

    def listing(self, rate: RateMonitor) -> Iterator[ListingEntry]:
        directory, name = sibling_path(self._reference.path, ""), None
        for name in self._files.names(directory):
            file = self._files.find(directory + name)
            yield name, file.stat().st_size if isinstance(file, Path) else file.size if file else 0
        if name is None:
            raise Failure(Reason.SOURCE_NOT_FOUND, f"{self._reference.image} has no file in {self._root}{directory}")

    def _pinned_or_newest(self, pinned: str | None) -> tuple[str, OciManifest]:
        try:
            return self._manifest(pinned or self._reference.version)
        except Failure as failure:
            if not (pinned and failure.reason is Reason.SOURCE_NOT_FOUND):
                raise
        # Registries garbage-collect untagged manifests. The newest may still have the same files.
        return self._manifest(self._reference.version)

    def _manifest(self, version: str) -> tuple[str, OciManifest]:
        return call_with_retries("the image's manifest", lambda _: self._registry.manifest(version))

    def _has_tar_layers(self, config: OciDescriptor, layers: list[OciDescriptor]) -> bool:
        """Whether this is a real container image.

        Artifacts borrow an image's config type for registries that accept no other, so only the config's content tells.
        """
        if all(_file_name(layer) == _file_name(layer, in_image=True) for layer in layers):
            return True  # no layer is in doubt
        return len(call_with_retries("the image's config", lambda _: self._registry.unpacked_digests(config))) == len(
            layers
        )

    def _unpack(self, layers: list[OciDescriptor], in_image: bool) -> LayeredFiles[OciDescriptor]:
        directory = self._saver.scratch / fingerprint(self._reference.uri)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        size_limit = SizeLimit(self._saver.size_limit.left, self._saver.size_limit.description)
        archives = {layer.digest: layer for layer in layers if not _file_name(layer, in_image)}
        if (size := sum(layer.size for layer in archives.values())) > size_limit.left:
            raise Failure(Reason.MODEL_TOO_LARGE, f"the layers have {size} bytes, above {size_limit.description}")

        def save(layer: OciDescriptor) -> PartialFile:
            path = directory / layer.digest
            return self._saver.save(path, f"the layer {layer.digest}", partial(self._registry.blob, layer))

        saved = dict(zip(archives, self._saver.in_parallel(save, archives.values()), strict=True))
        files: LayeredFiles[OciDescriptor] = LayeredFiles(self._root, directory, size_limit)
        for layer in layers:
            if name := _file_name(layer, in_image):
                files.add(name, layer)
                continue
            files.unpack(saved[layer.digest].path, saved[layer.digest].name)
            if archives[layer.digest] is layer:  # its last use
                saved[layer.digest].remove()
        return files


def _file_name(layer: OciDescriptor, in_image: bool = False) -> str | None:
    """Returns the file's name if the layer is one plain file, or None if it is an archive to unpack."""
    annotations, kind = layer.annotations or {}, layer.media_type
    if kind.startswith(_MODELPACK_TYPES):
        names = map(annotations.get, (*_MODELPACK_PATHS, _TITLE))
        return next(filter(None, names), None) if kind.endswith(".raw") else None
    # ORAS calls a plain file a tar layer, but never a compressed one. olot gives real tar layers a title.
    is_archive = kind.endswith(_COMPRESSED) or (in_image and kind.endswith(".tar"))
    return None if is_archive or annotations.get(_ORAS_DIRECTORY) == "true" else annotations.get(_TITLE)


def _for_linux(manifests: list[OciDescriptor]) -> OciDescriptor:
    """Chooses the same manifest of an index on every node, so that the digest is the same.

    It prefers linux/amd64, and so passes over attestations, which have the platform unknown/unknown.
    """

    def rank(manifest: OciDescriptor) -> tuple[bool, bool]:
        platform = manifest.platform or {}
        return platform.get("os", "linux") != "linux", platform.get("architecture") != "amd64"

    return min(manifests, key=rank)
