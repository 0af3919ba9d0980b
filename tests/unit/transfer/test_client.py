import io
import tarfile
import threading

import pytest

from enginefleet.api.gpunode import Offer
from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.certificate import create_certificate
from enginefleet.transfer.client import download
from enginefleet.transfer.server import TransferServer, base_url
from enginefleet.transfer.tree import DamagedTreeError, pack, tree_digest, unpack

FILES = {"model.onnx": b"graph", "weights/0.bin": bytes(range(256)) * 100}


@pytest.fixture
def tree(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_bytes(content)
    return tmp_path / "tree"


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    return tmp_path / "target"


@pytest.fixture
def tokens_seen():
    return []


@pytest.fixture
def offer(tree, tmp_path, tokens_seen):
    def lookup(_, token):
        tokens_seen.append(token)
        return tree if token == "right" else None

    certificate = create_certificate(tmp_path / "identity.pem")
    with TransferServer("127.0.0.1", 0, tmp_path / "identity.pem", lookup) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"{base_url('127.0.0.1', server.server_port)}/engines/key"
        yield Offer(url=url, certificate=certificate, token="right", digest=tree_digest(tree))
        server.shutdown()


def test_a_tree_arrives_whole(offer, target):
    download(offer, target, 1 << 20)
    assert {name: (target / name).read_bytes() for name in FILES} == FILES


@pytest.mark.parametrize(
    ("change", "limit", "words"),
    [({"token": "wrong"}, 1 << 20, "404"), ({"digest": "0" * 64}, 1 << 20, "digest"), ({}, 100, "larger")],
)
def test_a_refused_or_wrong_copy_is_a_transient_failure(offer, target, change, limit, words):
    with pytest.raises(Failure, match=words) as failure:
        download(offer.replace(**change), target, limit)
    assert failure.value.reason == Reason.SOURCE_UNAVAILABLE


@pytest.mark.parametrize("certificate", ["0" * 64, ""])
def test_the_token_goes_to_no_server_with_another_certificate(offer, target, tokens_seen, certificate):
    with pytest.raises(Failure):
        download(offer.replace(certificate=certificate), target, 1 << 20)
    assert tokens_seen == []


@pytest.mark.parametrize("length", [0, 100, 1024, 5000], ids=["empty", "in a header", "between files", "in a file"])
def test_a_truncated_stream_is_reported_as_damaged(tree, target, length):
    stream = io.BytesIO()
    pack(tree, stream)
    with pytest.raises(DamagedTreeError):
        unpack(io.BytesIO(stream.getvalue()[:length]), target, tree_digest(tree), 1 << 20)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
        ("../outside", tarfile.REGTYPE),
        ("{root}/outside", tarfile.REGTYPE),
        ("first/below", tarfile.REGTYPE),
        (".", tarfile.REGTYPE),
    ],
)
def test_only_plain_files_inside_the_directory_are_written(tmp_path, target, name, kind):
    stream, member = io.BytesIO(), tarfile.TarInfo(name.format(root=tmp_path))
    member.type, member.linkname = kind, "../outside"
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("first"))
        archive.addfile(member)
    with pytest.raises(DamagedTreeError, match=r"plain file|directory"):
        unpack(io.BytesIO(stream.getvalue()), target, "", 1 << 20)
    assert sorted(tmp_path.rglob("*")) == [target, target / "first"]
