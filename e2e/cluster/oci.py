"""Exports buildah's images as OCI archives that leave out the layers their receiver has."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from e2e.cluster import image_builder
from e2e.cluster.shell import digest, locked

_LAYOUT = image_builder.STORAGE / "oci"
_MANIFESTS = image_builder.STORAGE / "manifests"
_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
_CHUNK = 1 << 20


def write_archive(path: Path, images: Sequence[str], held_blobs: Path) -> None:
    documents, blobs, descriptors = {}, set(), []
    for image in images:
        text = _manifest(image)
        manifest, checksum = json.loads(text), hashlib.sha256(text).hexdigest()
        documents[f"blobs/sha256/{checksum}"] = text
        descriptor = {"mediaType": _MANIFEST_TYPE, "digest": f"sha256:{checksum}", "size": len(text)}
        descriptors.append({**descriptor, "annotations": {"io.containerd.image.name": image}})
        layers = [_blob(layer["digest"]) for layer in manifest["layers"]]
        blobs |= {layer for layer in layers if not (held_blobs / layer.name).exists()}
        blobs.add(_blob(manifest["config"]["digest"]))
    documents["index.json"] = json.dumps({"schemaVersion": 2, "manifests": descriptors}).encode()
    with tarfile.open(path, "w", copybufsize=_CHUNK) as archive:
        for name, text in documents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
        for file in (_LAYOUT / "oci-layout", *blobs):
            archive.add(file, file.relative_to(_LAYOUT))


def _manifest(image: str) -> bytes:
    record = _MANIFESTS / f"{digest(image)}.json"
    with locked("oci-layout"):
        if not record.exists():
            _MANIFESTS.mkdir(exist_ok=True)
            record.write_text(json.dumps(_export(image)))
        return record.read_bytes()


def _export(image: str) -> dict[str, Any]:
    """Copy an image into the shared layout, with its layers uncompressed.

    buildah always gzips what it writes there, but skips a layer that it finds there uncompressed.
    """
    (_LAYOUT / "index.json").unlink(missing_ok=True)
    image_builder.buildah("push", "--compression-format=gzip", "--compression-level=0", image, f"oci:{_LAYOUT}")
    [descriptor] = json.loads((_LAYOUT / "index.json").read_text())["manifests"]
    manifest = json.loads(_blob(descriptor["digest"]).read_text())
    plain_digests = json.loads(_blob(manifest["config"]["digest"]).read_text())["rootfs"]["diff_ids"]
    for layer, plain in zip(manifest["layers"], plain_digests, strict=True):
        if not _blob(plain).exists():
            draft = _LAYOUT / "draft"
            with gzip.open(_blob(layer["digest"])) as source, draft.open("wb") as target:
                shutil.copyfileobj(source, target, _CHUNK)
            draft.rename(_blob(plain))
            _blob(layer["digest"]).unlink()
        layer.update(mediaType=_LAYER_TYPE, digest=plain, size=_blob(plain).stat().st_size)
    return manifest


def _blob(name: str) -> Path:
    return _LAYOUT / "blobs" / name.replace(":", "/")
