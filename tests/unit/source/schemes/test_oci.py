import gzip
import random
import tarfile

import pytest

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.registry.archives import zstd
from enginefleet.source.registry.pull_secrets import logins_for
from enginefleet.source.registry.reference import parse_reference
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Server
from tests.servers.registry import PASSWORD, RegistryServer, docker_config, tar
from tests.unit.source.models import WEIGHTS, model_bytes

MODEL = model_bytes("w")
FILES = {"model.onnx": MODEL, "w": WEIGHTS}
DIGEST = "sha256:" + "a" * 64
OCI, TITLE = "application/vnd.oci.image", "org.opencontainers.image.title"


@pytest.fixture
def login(registry):
    return {"OCI_HTTP_REGISTRIES": registry.address, ".dockerconfigjson": docker_config(registry.address)}


def special(name, kind, target=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


def test_an_artifact_gives_only_the_files_that_the_model_needs(pod, registry, login, small_parts):
    large = random.Random(0).randbytes(3 * small_parts)
    registry.push_artifact("a/net:1", {"net.onnx": MODEL, "w": large, "README": b"words"})
    pod.fetch(f"oci://{registry.address}/a/net:1", login)
    assert pod.files() == {"model.onnx": MODEL, "w": large}


@pytest.mark.parametrize(
    "layers",
    [
        [
            (
                gzip.compress(tar(("net/m.onnx", MODEL), ("net/w", WEIGHTS))),
                "application/vnd.oci.image.layer.v1.tar+gzip",
                {"org.opencontainers.image.title": "net", "io.deis.oras.content.unpack": "true"},
            )
        ],
        [
            (MODEL, "application/vnd.cncf.model.weight.v1.raw", {"org.cncf.model.filepath": "net/m.onnx"}),
            (tar(("net/w", WEIGHTS)), "application/vnd.cncf.model.weight.v1.tar", {"org.cncf.model.filepath": "net/w"}),
        ],
    ],
    ids=["oras", "modelpack"],
)
def test_an_artifact_may_hold_archives(pod, registry, login, layers):
    registry.push("packed:1", layers)
    pod.fetch(f"oci://{registry.address}/packed:1/net/m.onnx", login)
    assert pod.files() == FILES


def test_an_images_layers_add_up_as_in_a_container(pod, registry, login):
    base = tar(("bin/sh", b"shell"), ("opt/other.onnx", b"x"), special("bin/ls", tarfile.SYMTYPE, "/bin/sh"))
    old = tar(("models/old.onnx", b"x"), ("models/v1/gone.onnx", b"x"), ("models/blobs/1", b"stale"))
    new = tar(
        ("./models/blobs/1", MODEL),
        ("models/blobs/2", WEIGHTS),
        ("models/.wh.old.onnx", b""),
        special("models/v1/m.onnx", tarfile.SYMTYPE, "../blobs/1"),
        special("models/v1/w", tarfile.LNKTYPE, "models/blobs/2"),
        ("models/v1/.wh..wh..opq", b""),
        special("models/pipe.onnx", tarfile.FIFOTYPE),
    )
    image = registry.push_image("car:image", base, old, new, base)
    attestation = registry.push_artifact("car:attestation", {"statement": b"{}"})
    index = registry.push_index("car:latest", {"unknown/unknown": attestation, "linux/arm64": image})
    assert pod.fetch(f"oci://{registry.address}/car", login).version == index["digest"]
    assert pod.files() == FILES
    assert list(pod.directory.parent.iterdir()) == [pod.directory]


@pytest.mark.parametrize(
    "base", [[tar(("bin/sh", b"shell"), ("opt/other.onnx", b"x"))], []], ids=["busybox", "scratch"]
)
@pytest.mark.parametrize("path", ["", "/onnx/net.onnx"])
def test_an_images_layers_are_archives_though_they_have_titles(pod, registry, login, base, path):
    registry.push_image("olot:1", *base, on_top={"onnx/net.onnx": MODEL, "onnx/w": WEIGHTS})
    pod.fetch(f"oci://{registry.address}/olot:1{path}", login)
    assert pod.files() == FILES


@pytest.mark.parametrize("config", [b"{}", b"", b'{"rootfs": {"type": "layers", "diff_ids": null}}'])
def test_an_artifact_stays_one_under_an_images_config_type(pod, registry, login, config):
    layers = [(content, f"{OCI}.layer.v1.tar", {TITLE: name}) for name, content in FILES.items()]
    registry.push("disguised:1", layers, (config, f"{OCI}.config.v1+json"))
    pod.fetch(f"oci://{registry.address}/disguised:1", login)
    assert pod.files() == FILES


@pytest.mark.parametrize("vendor", ["cncf", "cnai"])
@pytest.mark.parametrize("packing", ["raw", "tar", "tar+gzip", "tar+zstd"])
def test_each_media_type_of_modelpack(pod, registry, login, vendor, packing):
    pack = {"tar+gzip": gzip.compress, "tar+zstd": zstd.compress}.get(packing, bytes)
    kinds = ("weight", "weight.config", "doc", "code", "dataset")
    weights = {kind: WEIGHTS + kind.encode() for kind in kinds}
    contents = [("weight", "model.onnx", model_bytes(*kinds)), *((kind, kind, weights[kind]) for kind in kinds)]
    layers = [
        (
            content if packing == "raw" else pack(tar((name, content))),
            f"application/vnd.{vendor}.model.{kind}.v1.{packing}",
            {f"org.{vendor}.model.filepath": name, TITLE: name},
        )
        for kind, name, content in contents
    ]
    registry.push("modelpack:1", layers, (b"{}", f"application/vnd.{vendor}.model.config.v1+json"))
    pod.fetch(f"oci://{registry.address}/modelpack:1", login)
    assert pod.files() == {"model.onnx": model_bytes(*kinds), **weights}


def push_zstd(registry, layer):
    registry.push("zstd:1", [(layer, f"{OCI}.layer.v1.tar+zstd", {})], (b"{}", f"{OCI}.config.v1+json"))
    return f"oci://{registry.address}/zstd:1"


def test_a_zstd_layer_may_have_many_frames_and_some_to_skip(pod, registry, login):
    """zstd:chunked and pzstd write such layers."""
    archive, skipped = tar(("models/m.onnx", MODEL), ("models/w", WEIGHTS)), b"\x53\x2a\x4d\x18\x02\0\0\0ab"
    frames = [zstd.compress(archive[start : start + 700]) for start in range(0, len(archive), 700)]
    pod.fetch(push_zstd(registry, skipped.join([b"", *frames, b""])), login)
    assert pod.files() == FILES


@pytest.mark.parametrize("damage", [lambda layer: layer[:-9000], lambda layer: layer[:4] + bytes([255]) * 99])
def test_a_damaged_zstd_layer_has_a_reason(pod, registry, login, damage):
    layer = zstd.compress(tar(("models/m.onnx", random.Random(0).randbytes(400_000))))
    assert pod.reason(push_zstd(registry, damage(layer)), login) is Reason.UNUSABLE_IMAGE


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_layer_is_measured_by_what_it_unpacks_to(pod, registry, login, compress, kind):
    (huge := special("usr/zeros", kind)).size = 2 << 30
    policy = SourcePolicy(allow_local_addresses=True, max_size_gib=1)
    assert pod.reason(push_zstd(registry, compress(huge.tobuf())), login, policy=policy) is Reason.MODEL_TOO_LARGE


def test_a_pin_outlasts_a_moving_tag(pod, registry, login):
    uri = f"oci://{registry.address}/moving:1"
    pushed = registry.push_artifact("moving:1", FILES)
    first = pod.fetch(uri, login)
    assert first.version == pushed["digest"]
    registry.push_artifact("moving:1", {"model.onnx": model_bytes()})
    assert pod.fetch(uri, login, version=first.version, digest=first.digest) == first
    assert pod.fetch(f"{uri}@{first.version}", login) == first
    assert pod.reason(uri, login, version=DIGEST, digest=first.digest) is Reason.SOURCE_CHANGED


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (tar(("models/../../up.onnx", MODEL)), Reason.UNSAFE_PATH),
        (tar(("etc/m.onnx", MODEL), special("models/m.onnx", tarfile.SYMTYPE, "/etc/m.onnx")), Reason.UNSAFE_PATH),
        (tar(special("models/m.onnx", tarfile.SYMTYPE, "../../../../../secret")), Reason.UNSAFE_PATH),
        (tar(special("models/m.onnx", tarfile.LNKTYPE, "../secret")), Reason.UNSAFE_PATH),
        (tar(special("models/d", tarfile.SYMTYPE, "/tmp"), ("models/d/m.onnx", MODEL)), Reason.UNSAFE_PATH),
        (tar(special("models/m.onnx", tarfile.SYMTYPE, "m.onnx")), Reason.UNSAFE_PATH),
        (tar(special("models/d/up", tarfile.SYMTYPE, ".."), ("models/m.onnx", MODEL)), Reason.UNSAFE_PATH),
        (tar(("mnt/m.onnx", MODEL)), Reason.SOURCE_NOT_FOUND),
        (tar(("models/m.onnx", bytes(9000)))[:2000], Reason.UNUSABLE_IMAGE),
        (b"no archive" * 100, Reason.UNUSABLE_IMAGE),
    ],
    ids=lambda value: value if isinstance(value, Reason) else "",
)
def test_a_bad_layer_has_a_reason(pod, registry, login, layer, reason):
    registry.push_image("bad:1", layer)
    assert pod.reason(f"oci://{registry.address}/bad:1", login) is reason
    assert list(pod.directory.parent.iterdir()) == [pod.directory]


def test_what_the_registry_has_altered_is_refused(pod, registry, login):
    content = model_bytes(name="altered")
    pushed = registry.push_artifact("altered:1", {"m.onnx": content})
    uri = f"oci://{registry.address}/altered@{pushed['digest']}"
    registry.blob_file(pod.fetch(uri, login).digest).write_bytes(model_bytes(name="ALTERED"))
    assert "where the source states" in pod.failure(uri, login).message
    (manifest := registry.blob_file(pushed["digest"])).write_text(manifest.read_text().replace("m.onnx", "n.onnx"))
    assert pod.reason(uri, login) is Reason.CHECKSUM_MISMATCH


@pytest.mark.parametrize("tokens", [False, True])
def test_each_pull_secret_is_tried(pod, tmp_path, tokens):
    with RegistryServer(tokens=tokens) as registry:
        uri, plain = f"oci://{registry.address}/team/net:1", {"OCI_HTTP_REGISTRIES": f"a.test, {registry.address}"}
        registry.push_artifact("team/net:1", FILES)
        directories = [str(tmp_path / name) for name in ("absent", "wrong", "right")]
        for name, password in {"wrong": "hunter22", "right": PASSWORD}.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / ".dockerconfigjson").write_text(docker_config(registry.address, password))
        assert "none for it in imagePullSecrets" in pod.failure(uri, plain).message
        assert pod.reason(uri, plain, pull_secret_directories=directories[:2]) is Reason.SOURCE_UNAUTHORIZED
        assert pod.reason(f"{uri}0", plain, pull_secret_directories=directories) is Reason.SOURCE_NOT_FOUND
        pod.fetch(uri, plain, pull_secret_directories=directories)
        assert pod.files() == FILES
        if tokens:
            registry.push_artifact("public/net:1", FILES)
            pod.fetch(f"oci://{registry.address}/public/net:1", plain)


def test_a_registry_is_held_to_tls_and_to_the_policy(pod, registry, login, web):
    uri = f"oci://{registry.address}/net:1"
    assert pod.reason(uri, login | {"OCI_HTTP_REGISTRIES": "other.test"}) is Reason.SOURCE_UNAVAILABLE
    assert pod.reason(uri, login, policy=SourcePolicy()) is Reason.SOURCE_FORBIDDEN
    with Server(tls=(authority := PrivateAuthority())) as secure:
        secure.next_replies = [Reply(401, headers={"WWW-Authenticate": f'Bearer realm="{web.url}/token"'})]
        address = secure.url.removeprefix("https://")
        secret = {"ca.crt": authority.pem, ".dockerconfigjson": docker_config(address)}
        assert pod.reason(f"oci://{address}/net:1", secret) is Reason.SOURCE_FORBIDDEN
    assert web.requests == []


def test_a_host_that_a_redirect_leads_to_gets_no_login(pod, web):
    with Server() as front:
        front.next_replies = [Reply(307, headers={"Location": f"{web.url}/blob"})]
        web.next_replies = [Reply(401, headers={"WWW-Authenticate": f'Bearer realm="{web.url}/token"'})]
        address = front.url.removeprefix("http://")
        secret = {"OCI_HTTP_REGISTRIES": address, ".dockerconfigjson": docker_config(address)}
        assert pod.reason(f"oci://{address}/net:1", secret) is Reason.SOURCE_UNAUTHORIZED
    assert [request.headers["Authorization"] for request in web.requests] == [None]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("net", "docker.io/library/net:latest/"),
        ("team/net:v1", "docker.io/team/net:v1/"),
        ("registry:5000/a/net", "registry:5000/a/net:latest/"),
        ("r.test/a/net:1/onnx/m:1.onnx", "r.test/a/net:1/onnx/m:1.onnx"),
        (f"[fd12::1]:5000/net:1@{DIGEST}/d/", f"[fd12::1]:5000/net@{DIGEST}/d/"),
    ],
)
def test_a_name_means_what_it_does_to_the_kubelet(written, meant):
    assert parse_reference(f"oci://{written}").uri == f"oci://{meant}"


@pytest.mark.parametrize("written", ["r.test/Net", "r.test/../net", "r.test/net@sha256:abc", "u:p@r.test/net"])
def test_a_malformed_name_is_refused(written):
    with pytest.raises(Failure, match="InvalidSpec"):
        parse_reference(f"oci://{written}")


@pytest.mark.parametrize(
    ("place", "image", "is_sent"),
    [
        ("https://index.docker.io/v1/", "team/net", True),
        ("*.r.test", "eu.r.test/net", True),
        ("*.test", "eu.r.test/net", False),
        ("r.test", "r.test:5000/net", False),
        ("r.*", "r.test:5000/net", False),
        ("r.*:5000", "r.test:5000/net", True),
        ("r.test/team", "r.test/team/net", True),
        ("r.test/team", "r.test/teams/net", False),
    ],
)
def test_a_login_goes_only_where_it_belongs(tmp_path, place, image, is_sent):
    (tmp_path / ".dockerconfigjson").write_text(docker_config(place))
    assert bool(logins_for(parse_reference(f"oci://{image}"), [str(tmp_path)])) == is_sent
