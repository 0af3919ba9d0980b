"""Derives one `storageUri` from the several ways in which KServe brings a model to its server."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.draft import ModelDraft
from enginefleet.cli.kserve.section import NotImportableError, Section

MODELS = PurePosixPath("/mnt/models")
_SCHEMES = ("http", "https", "s3", "gs", "hf", "oci", "pvc")
_GIVE_URI = "give the model's address with --storage-uri"
_COPY = f"Copy the model's files to s3://, gs://, hf://, oci:// or pvc://, and {_GIVE_URI}"
_UNSUPPORTED = {
    r"(https?|s3|gs)://.*\.(zip|tar|tgz|tar\.gz)": "is an archive, which is not unpacked",
    r"https?://.*\.git(#.*)?": "is a git repository, which is not cloned",
    r"https://[^/]+\.(blob|file)\.(core\.windows|storage\.azure)\.net/.*(?<!\.onnx)": "is a directory in Azure Storage",
    r"hf://[^/]*": "names no owner, which hf://OWNER/REPO needs",
}


@dataclass(frozen=True)
class Mount:
    """Files that KServe puts at a path in the server's container."""

    field: str
    uri: str
    path: PurePosixPath = MODELS
    is_volume: bool = False


def predictor_mounts(draft: ModelDraft, predictor: Section, model: Section) -> Iterator[Mount]:
    if uri := model.take("storageUri", str):
        yield Mount(f"{model.path}.storageUri", uri)
    entries = predictor.children("storageUris")
    for entry in entries:
        yield Mount(entry.path, entry.take("uri", str) or "", PurePosixPath(entry.take("mountPath", str) or MODELS))
    if "storage" in model:
        yield from _storage_spec(draft, model.child("storage", advice.STORAGE), has_uri=bool(uri or entries))


def _storage_spec(draft: ModelDraft, storage: Section, *, has_uri: bool) -> Iterator[Mount]:
    """Reads a `storage` spec. Its bucket and credentials are JSON in a Secret, unless `parameters` override them."""
    key, path, parameters = storage.take("key", str), storage.take("path", str), storage.take("parameters", dict) or {}
    secret = draft.spec.pop("secretName", "storage-config")
    entry = f"the entry {key or 'default'} of the Secret {secret}"
    keys = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL and AWS_REGION"
    draft.notes.append(f"{storage.path}.key: {entry} is not read. Set secretName to a Secret with {keys}")
    used: tuple[str, ...] = ()
    if path and (has_uri or draft.given_uri):
        draft.notes.append(f"{storage.path}.path: a model has one storageUri")
    elif not (has_uri or draft.given_uri):
        if not (bucket := parameters.get("bucket")) or parameters.get("type", "s3") != "s3":
            example = f"such as s3://BUCKET/{(path or '').lstrip('/')}"
            raise NotImportableError(f"{storage.path} leaves its address to {entry}: {_GIVE_URI}, {example}")
        used = ("type", "bucket")
        yield Mount(storage.path, f"s3://{bucket}/{(path or '').lstrip('/')}")
    for name in (name for name in parameters if name not in used):
        draft.notes.append(f"{storage.path}.parameters.{name}: the download's settings belong in that Secret")


def pvc_mounts(pod: Section, container: Section) -> Iterator[Mount]:
    claims = {
        str(volume.get("name")): claim.get("claimName")
        for volume in pod.mappings("volumes")
        if isinstance(claim := volume.get("persistentVolumeClaim"), dict)
    }
    for mount in container.mappings("volumeMounts"):
        if (claim := claims.get(str(mount.get("name")))) and "subPathExpr" not in mount:
            uri, path = f"pvc://{claim}/{mount.get('subPath', '')}", PurePosixPath(str(mount.get("mountPath")))
            yield Mount(f"{container.path}.volumeMounts", uri, path, is_volume=True)


def storage_uri(draft: ModelDraft, location: str, mounts: Sequence[Mount], *, is_repository: bool) -> str:
    """Returns the model's URI. `location` is the path or URI that the server was told to read."""
    if draft.given_uri:
        uri, used = draft.given_uri, list(mounts[:1])
    elif "://" in location:
        uri, used = location, []
    else:
        uri, mount = _mounted_at(PurePosixPath(location or MODELS), mounts, is_repository=is_repository)
        used = [mount]
    unused = (mount for mount in mounts if mount not in used and not mount.is_volume)
    draft.notes += [f"{mount.field}: a model has one storageUri, and these files are not fetched" for mount in unused]
    return _check_supported(re.sub(r"^oci\+(native|fetch):", "oci:", uri))


def _mounted_at(directory: PurePosixPath, mounts: Sequence[Mount], *, is_repository: bool) -> tuple[str, Mount]:
    """Returns the URI of the files at a directory of the container, and the mount that provides them."""
    downloads = [mount for mount in mounts if not mount.is_volume]
    above = [mount for mount in mounts if directory.is_relative_to(mount.path)]
    below = [mount for mount in mounts if directory in mount.path.parents]
    deepest = max(above, key=lambda mount: len(mount.path.parts), default=None)
    # A volume at the path of a download only holds that download.
    parts = [mount for mount in downloads if deepest and mount.path == deepest.path]
    if (below and (is_repository or not deepest)) or len(parts) > 1:
        fields = ", ".join(dict.fromkeys(mount.field for mount in (*above, *below)))
        raise NotImportableError(f"{directory} is put together from {fields}. Lay it out in one place, and {_GIVE_URI}")
    if mount := next(iter(parts), deepest):
        inner = directory.relative_to(mount.path)
        return f"{mount.uri.rstrip('/')}/{inner}" if inner.parts else mount.uri, mount
    if len(downloads) == 1 and directory == MODELS:  # the runtime's own arguments must name the other path
        return downloads[0].uri, downloads[0]
    raise NotImportableError(f"no storageUri or PVC brings a model to {directory}: {_GIVE_URI}")


def _check_supported(uri: str) -> str:
    """Returns the URI if it can be fetched. Errors do not quote it, since it may be signed."""
    scheme, found, _ = uri.partition("://")
    if scheme not in _SCHEMES:
        kind = f"has the scheme {scheme}://, which is not read" if found else "has no scheme"
        raise NotImportableError(f"the model's address {kind}. {_COPY}")
    for pattern, fault in _UNSUPPORTED.items():
        if re.fullmatch(pattern, uri.partition("?")[0]):
            raise NotImportableError(
                f"the model's address {fault}. {_GIVE_URI.capitalize() if scheme == 'hf' else _COPY}"
            )
    return uri
