"""Every label, annotation and derived name. Users' selectors and scripts depend on them, so they must not change."""

import hashlib
import json
import re
from functools import lru_cache

GROUP = "enginefleet.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

SM_LABEL = f"{GROUP}/sm"
CLASS_LABEL_PREFIX = f"class.{GROUP}/"
READY_LABEL_PREFIX = f"ready.{GROUP}/"
FULL_LABEL_PREFIX = f"full.{GROUP}/"  # the node's shared GPUs have no room for another pod of this release
GPU_PRICE_LABEL = f"{GROUP}/gpu-price"  # an administrator sets this one

# On every object that the operator watches, so that the rest of the cluster costs it nothing.
ROLE_LABEL = f"{GROUP}/role"
MODEL_LABEL = f"{GROUP}/model"
MODEL_UID_LABEL = f"{GROUP}/model-uid"  # tells a model's pods from those of a deleted model of its name
REVISION_LABEL = f"{GROUP}/revision"
RUNTIME_LABEL = f"{GROUP}/runtime"
PROTOCOL_LABEL = f"{GROUP}/protocol"  # on a pod whose protocol is not Triton's
RELEASE_LABEL = f"{GROUP}/release"
GPU_CLASS_LABEL = f"{GROUP}/gpu-class"  # on a running Triton pod, whose class is known only at launch
GPU_GROUP_LABEL = f"{GROUP}/gpu-group"  # on a Triton pod that must run on certain GPUs
SHARING_LABEL = f"{GROUP}/sharing"  # on a Triton pod that shares a GPU: `measured`, or the spec's `memoryMiB`
NAMESPACE_LABEL = f"{GROUP}/namespace"  # the model's namespace, on its objects in the operator's namespace

RETRY_ANNOTATION = f"{GROUP}/retry"
REFETCH_ANNOTATION = f"{GROUP}/refetch"
REBUILD_ANNOTATION = f"{GROUP}/rebuild"
APPROVE_ANNOTATION = f"{GROUP}/approve-interface-change"
CHECK_RELEASE_ANNOTATION = f"{GROUP}/check-release"  # `RELEASE.NONCE`, while `enginefleet rollback` awaits its files
ROLLBACK_DIGEST_ANNOTATION = f"{GROUP}/rollback-digest"  # ties a `digest` that a rollback set to its `storageUri`
ROTATE_ANNOTATION = f"{GROUP}/rotate-tokens"

SHARING_GATE = f"{GROUP}/sharing"  # holds a pod back from the scheduler until it has a preferred node

# The kubelet's pod-resources API shows no labels, so the agent knows these pods by their container.
HOLDER_CONTAINER = "enginefleet-holder"
PLACEHOLDER_CONTAINER = "enginefleet-placeholder"

DEFAULT_GPU_RESOURCE = "nvidia.com/gpu"
UNPRIVILEGED_ID = 65532

_MAX_PLAIN_NAME_LENGTH = 46


def is_our_node_label(key: str) -> bool:
    return key.startswith((SM_LABEL, CLASS_LABEL_PREFIX, READY_LABEL_PREFIX, FULL_LABEL_PREFIX))


def fingerprint(value: object, length: int = 16) -> str:
    """Returns a stable hash of a JSON value, as `length` hexadecimal digits."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:length]


def holder_prefix(node: str, runtime: str) -> str:
    """Returns the start of the names of the pods that reserve GPUs for this agent."""
    return f"enginefleet-holder-{fingerprint([node, runtime], 10)}-"


def revision_stem(revision: str) -> str:
    """Returns the short name of the revision's model."""
    return revision.rpartition("-")[0]


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """Returns the name itself if it is valid for a Service and leaves room for a suffix, or else a hashed form."""
    if len(name) <= _MAX_PLAIN_NAME_LENGTH and re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
        return name
    stem = slug(name if name[:1].isalpha() else f"m-{name}")[: _MAX_PLAIN_NAME_LENGTH - 9].rstrip("-")
    return f"{stem}-{fingerprint(name, 8)}"
