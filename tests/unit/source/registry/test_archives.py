"""The limit on a layer's tar headers, under each compression."""

import io
import tarfile

import pytest

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.registry.archives import open_layer

CONTENT = bytes(3 << 20)


def write_layer(path, compression, comment_bytes):
    with tarfile.open(path, f"w:{compression}") as archive:
        archive.addfile(tarfile.TarInfo("first"))
        member = tarfile.TarInfo("second")
        member.size, member.pax_headers = len(CONTENT), {"comment": "x" * comment_bytes}
        archive.addfile(member, io.BytesIO(CONTENT))
    return path


def read_layer(path):
    with open_layer(path, "the layer") as archive:
        return {member.name: archive.extractfile(member).read() for member in iter(archive.next, None)}


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_a_header_may_have_a_mebibyte_and_the_content_more(tmp_path, compression):
    layer = write_layer(tmp_path / "layer", compression, (1 << 20) - 100)
    assert read_layer(layer) == {"first": b"", "second": CONTENT}


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_a_larger_header_is_refused(tmp_path, compression):
    with pytest.raises(Failure) as raised:
        read_layer(write_layer(tmp_path / "layer", compression, (1 << 20) + 4096))
    assert raised.value.reason is Reason.MODEL_TOO_LARGE
