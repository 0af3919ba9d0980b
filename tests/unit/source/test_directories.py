"""A whole directory, from every source that can list one."""

import pytest

from enginefleet.api.source.fetch import ModelDescription, SourcePolicy
from enginefleet.diagnosis import Failure, Reason
from enginefleet.formats import FORMATS
from enginefleet.source.local import local_digest
from enginefleet.transfer.listing import MAX_NAMES, checked_listing
from tests.servers.gcs import GcsServer
from tests.servers.hub import HubServer
from tests.servers.registry import docker_config, tar
from tests.unit.source.models import WEIGHTS, model_bytes, write_model

FILES = {"a/config.pbtxt": b"name: 'a'", "a/1/model.onnx": b"graph", "b é#?/1/__init__.py": b"", "README": b"words"}
TREE = {"format": "tree"}


class Tree:
    late_files = ()
    graph_file = None

    def entry_uri(self, storage_uri):
        return storage_uri.rstrip("/") + "/"

    def collect(self, downloads, sha256, intent=None):
        downloads.tree(lambda name: not name.endswith(".DS_Store"))

    def describe_fetched(self, directory):
        return ModelDescription()


@pytest.fixture(autouse=True)
def _format(monkeypatch):
    monkeypatch.setitem(FORMATS, "tree", Tree())


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf", "pvc", "oci"])
def test_every_source_gives_the_same_files_and_digest(pod, site, minio, registry, scheme):
    stored = {f"repo/{name}": content for name, content in (FILES | {"a/.DS_Store": b"."}).items()}
    stored["repository/other"] = b"shares the prefix"
    write(site, stored)
    with GcsServer() as gcs, HubServer() as hub:
        root = {"hf": "hf://o/r", "oci": f"oci://{registry.address}/tree:1"}.get(scheme, f"{scheme}://tree")
        if scheme == "s3":
            minio.create_bucket("tree")
        for name, content in (stored | {"repo/a/2/": b""}).items():  # as a console makes a folder
            gcs.put("tree", name, content)
            if scheme == "s3":
                minio.client.put_object(Bucket="tree", Key=name, Body=content)
        hub.publish("o/r", site)
        registry.push_image("tree:1", tar(*((f"models/{name}", content) for name, content in stored.items())))
        secret = minio.environment | {"GCS_ENDPOINT": gcs.url, "HF_ENDPOINT": hub.url}
        secret |= {"OCI_HTTP_REGISTRIES": registry.address, ".dockerconfigjson": docker_config(registry.address)}
        options = TREE | {"claim_directory": str(site)}

        fetched = pod.fetch(f"{root}/repo", secret, **options)
        assert pod.files() == FILES
        assert fetched.digest == local_digest(Tree(), site / "repo")
        assert pod.fetch(f"{root}/repo/", secret, version=fetched.version, digest=fetched.digest, **options) == fetched
        assert pod.reason(f"{root}/rep", secret, **options) is Reason.SOURCE_NOT_FOUND
        no_room = SourcePolicy(allow_local_addresses=True, max_size_gib=0)
        assert pod.reason(f"{root}/repo", secret, policy=no_room, **options) is Reason.MODEL_TOO_LARGE


def test_a_web_server_cannot_list(pod, web):
    assert pod.reason(f"{web.url}/repo", **TREE) == Reason.INVALID_SPEC
    assert web.requests == []


def test_the_digest_of_a_lone_file_covers_its_name(pod, site):
    write(site, {"one/a/1/model.onnx": b"graph", "other/b/1/model.onnx": b"graph"})
    one, other = (pod.fetch(f"pvc://c/{name}", claim_directory=str(site), **TREE) for name in ("one", "other"))
    assert local_digest(Tree(), site / "one") == one.digest != other.digest


@pytest.mark.parametrize(
    "name", ["../up", "/root", "a//b", "a/./b", "a\nb", "\udc80", "x" * 256, "ok/below"], ids=ascii
)
def test_a_name_must_be_a_plain_path(name):
    with pytest.raises(Failure) as refusal:
        checked_listing([("ok", 1), (name, 1)], "the tree")
    assert refusal.value.reason is Reason.UNSAFE_PATH


def test_an_unsafe_name_stops_the_fetch_before_any_download(pod):
    with GcsServer() as gcs:
        for name in ("repo/a", "repo/../../up"):
            gcs.put("bucket", name, b"x")
        assert pod.reason("gs://bucket/repo", {"GCS_ENDPOINT": gcs.url}, **TREE) is Reason.UNSAFE_PATH
    assert len(gcs.requests) == 1


def test_a_long_listing_is_not_read_to_its_end():
    names = ((str(number), 0) for number in range(2 * MAX_NAMES))
    with pytest.raises(Failure, match="ModelTooLarge"):
        checked_listing(names, "the tree")
    assert next(names) == (str(MAX_NAMES + 1), 0)


def test_links_within_a_pvc_arrive_as_files(pod, site):
    write(site, {"shared/1/model.onnx": b"graph", "repo/README": b"words"})
    (site / "repo" / "a").symlink_to("../shared")
    (site / "repo" / "NOTES").symlink_to("README")
    pod.fetch("pvc://claim/repo", claim_directory=str(site), **TREE)
    assert pod.files() == {"a/1/model.onnx": b"graph", "README": b"words", "NOTES": b"words"}


@pytest.mark.parametrize("target", ["../../secret", ".", "..", "link", "absent"])
def test_a_link_may_not_leave_the_pvc_or_loop(pod, site, target):
    write(site, {"repo/README": b"words"})
    (site / "repo" / "link").symlink_to(target)
    assert pod.reason("pvc://claim/repo", claim_directory=str(site), **TREE) is Reason.UNSAFE_PATH


def test_a_directory_stands_for_its_onnx_file(pod, site):
    options = {"claim_directory": str(site)}
    assert pod.reason("pvc://claim/", **options) is Reason.SOURCE_NOT_FOUND
    write_model(site / "onnx" / "half.onnx", name="half")
    pod.fetch("pvc://claim/", **options)
    write_model(site / "onnx" / "small.onnx", name="small")
    assert "onnx/half.onnx, onnx/small.onnx" in pod.failure("pvc://claim/", **options).message
    write_model(site / "onnx" / "model.onnx", "w")
    pod.fetch("pvc://claim/", **options)
    assert pod.files() == {"model.onnx": model_bytes("w"), "w": WEIGHTS}
