import errno
import hashlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from enginefleet.api.source.fetch import REQUEST_VARIABLE, FetchResult, SourcePolicy
from enginefleet.api.termination import TerminationMessage
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.credentials.redaction import redact
from enginefleet.source.credentials.settings import FetchSettings
from enginefleet.source.fetch import failure_message, termination_message
from enginefleet.source.files.partial_file import PartialFile
from tests.servers.base import Reply
from tests.unit.source.models import model_bytes, write_model


def run_container(request, message_path, *flags):
    return subprocess.run(
        [sys.executable, *flags, "-m", "enginefleet.source.fetch", message_path],
        env={**os.environ, REQUEST_VARIABLE: request.model_dump_json(by_alias=True)},
        capture_output=True,
        text=True,
    )


def limited(gib):
    return SourcePolicy(allow_local_addresses=True, max_size_gib=gib)


def test_the_container_reports_the_model_and_loads_no_other_scheme(pod, site, web, tmp_path):
    content = write_model(site / "m.onnx")
    done = run_container(pod.request(f"{web.url}/m.onnx"), tmp_path / "message", "-X", "importtime")
    assert done.returncode == 0
    assert FetchResult.model_validate_json((tmp_path / "message").read_text()).size_bytes == len(content)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"requests", "boto3", "huggingface_hub", "google.auth"} == {"requests"}


def test_the_container_reports_a_failure_in_one_line(pod, web, tmp_path):
    done = run_container(pod.request(f"{web.url}/m.onnx?sig=sesame"), tmp_path / "message")
    line = f"enginefleet: SourceNotFound: {web.url}/m.onnx answered 404 Not Found"
    assert done.returncode == 1
    assert done.stdout + done.stderr == f"{line}\n"
    problem = TerminationMessage.split((tmp_path / "message").read_text())[0].problem
    assert f"enginefleet: {problem}" == line
    assert problem.evidence == [line]
    assert problem.stage == "Fetch"
    assert problem.scope == "Model"


@pytest.mark.parametrize("character", ["a", "\N{SNOWMAN}", "\x01", "\udc80"], ids=ascii)
def test_a_long_failure_is_cut_inside_its_json(character):
    line = failure_message(Failure(Reason.SOURCE_NOT_FOUND, character * 9000)).line()
    assert len(line.encode()) <= 4096
    assert len(TerminationMessage.split(line)[0].message) > 100


def test_inputs_that_do_not_fit_are_left_out(pod, site, web):
    (site / "m.onnx").write_bytes(model_bytes(inputs=200))
    fetched = pod.fetch(f"{web.url}/m.onnx")
    assert FetchResult.model_validate_json(termination_message(fetched)) == fetched.replace(inputs=None)


def test_sha256_is_of_the_onnx_file_in_any_case(pod, site, web):
    checksum = hashlib.sha256(write_model(site / "m.onnx", "w")).hexdigest()
    assert pod.fetch(f"{web.url}/m.onnx", sha256=checksum.upper()).digest != checksum
    assert pod.reason(f"{web.url}/m.onnx", sha256="0" * 64) is Reason.CHECKSUM_MISMATCH


def test_changed_weights_break_the_pin(pod, site, web):
    write_model(site / "m.onnx", "w")
    digest = pod.fetch(f"{web.url}/m.onnx").digest
    (site / "w").write_bytes(bytes(16))
    assert pod.reason(f"{web.url}/m.onnx", digest=digest) is Reason.SOURCE_CHANGED


def test_what_an_earlier_container_left_is_removed(pod, site, web):
    write_model(site / "m.onnx")
    write_model(pod.directory / "old" / "m.onnx")
    pod.fetch(f"{web.url}/m.onnx")
    assert list(pod.files()) == ["model.onnx"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"<html>Sign in</html>", Reason.CORRUPT_ONNX),
        (b"version https://git-lfs.github.com/spec/v1", Reason.GIT_LFS_POINTER),
        (model_bytes("absent"), Reason.MISSING_EXTERNAL_DATA),
        (model_bytes("../up"), Reason.UNSAFE_EXTERNAL_DATA),
        (model_bytes("./model.onnx"), Reason.UNSAFE_EXTERNAL_DATA),
        (model_bytes("w", "w/w"), Reason.UNSAFE_EXTERNAL_DATA),
    ],
    ids=lambda value: value if isinstance(value, Reason) else "",
)
def test_a_bad_model_has_a_reason(pod, site, web, content, reason):
    (site / "m.onnx").write_bytes(content)
    assert pod.reason(f"{web.url}/m.onnx") is reason


def test_the_announced_size_of_all_files_is_limited(pod, web):
    web.next_replies = [Reply(200, model_bytes("w")), Reply(200, b"", {"Content-Length": str(1 << 30)})]
    assert pod.reason(f"{web.url}/m.onnx", policy=limited(1)) is Reason.MODEL_TOO_LARGE


def test_an_unannounced_size_is_limited(pod, web):
    web.next_replies = [Reply(200, model_bytes(), {"Content-Length": None})]
    assert pod.reason(f"{web.url}/m.onnx", policy=limited(0)) is Reason.MODEL_TOO_LARGE


def test_a_disk_that_is_too_small_is_noticed_first(pod, site, web, monkeypatch):
    write_model(site / "m.onnx")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    assert pod.reason(f"{web.url}/m.onnx") is Reason.DISK_FULL


def test_a_disk_that_fills_is_not_retried(pod, site, web, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_model(site / "m.onnx")
    monkeypatch.setattr(PartialFile, "write_at", write)
    assert pod.reason(f"{web.url}/m.onnx") == Reason.DISK_FULL
    assert len(web.requests) == 1


def test_the_secret_sets_only_listed_keys_and_only_for_the_download(pod, site, web):
    write_model(site / "m.onnx")
    before = dict(os.environ)
    pod.fetch(f"{web.url}/m.onnx", {"ALL_PROXY": "http://unlisted.test", "NO_PROXY": "other.test"})
    assert os.environ == before


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("HTTP_BEARER_TOKEN", "sesame\nstreet"),
        ("ca.crt", "sesame"),
        ("HTTP_PROXY", "http://a:sesame/@p.test"),
    ],
)
def test_a_malformed_value_is_named_and_not_quoted(pod, web, key, value):
    failure = pod.failure(f"{web.url}/m.onnx", {key: value})
    assert key in failure.message
    assert "sesame" not in failure.message


def test_redaction_hides_what_a_library_quotes():
    settings = FetchSettings({"HTTP_AUTHORIZATION": "Basic c2VzYW1l"}, {"HTTPS_PROXY": "bob:hunter%402@proxy"})
    text = "GET https://a:p@ss@h/m?sig=1 with url: /m?sig=2\nsent c2VzYW1l and hunter@2"
    assert redact(text, [], settings) == "GET https://h/m with url: /m sent *** and ***"
