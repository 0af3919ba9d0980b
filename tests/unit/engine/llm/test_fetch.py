"""The source pod's real code fetches a checkpoint from servers on loopback."""

from pathlib import Path

import pytest

from e2e.models.checkpoints import tiny_llama, tiny_llava, tiny_vila, write_weights
from enginefleet.api.source.fetch import FetchResult
from enginefleet.diagnosis import Reason
from enginefleet.source.fetch import termination_message
from tests.servers.base import Reply
from tests.servers.files import FileServer
from tests.servers.gcs import GcsServer
from tests.servers.hub import HubServer

LLM = {"format": "tensorrt-llm"}


def contents(directory: Path) -> dict[str, bytes]:
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ending", ["", "/", "/config.json", "?key=a/b"])
def test_a_directory_on_the_web_however_it_is_named(pod, site, web, ending):
    expected = contents(tiny_llava(site / "m"))
    fetched = pod.fetch(f"{web.url}/m{ending}", **LLM)
    assert pod.files() == expected
    assert fetched.size_bytes == sum(map(len, expected.values()))
    assert set(web.gets.values()) == {1}
    assert all(request.target.endswith("?key=a/b") == ("?" in ending) for request in web.requests)
    assert FetchResult.model_validate_json(termination_message(fetched)).checkpoint.visual_tokens == 576


def test_a_hub_repository_stays_at_its_pinned_commit(pod, site):
    old, new = tiny_vila(site / "old"), tiny_llama(site / "new")
    with HubServer() as hub:
        secret = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_mine"}
        commit = hub.publish("o/r", old, token="hf_mine")
        first = pod.fetch("hf://o/r", secret, **LLM)
        assert first.version == commit
        assert first.checkpoint.visual_tokens == 196

        hub.publish("o/r", new, token="hf_mine")
        assert pod.fetch("hf://o/r", secret, version=commit, digest=first.digest, **LLM) == first
        assert pod.files() == contents(old)
        pod.fetch("hf://o/r@main", secret, **LLM)
        assert pod.files() == contents(new)


def test_a_prefix_in_google_cloud_storage(pod, site):
    expected = contents(tiny_llama(site))
    with GcsServer() as gcs:
        for name, content in expected.items():
            gcs.put("bucket", f"a?b/{name}", content)
        pod.fetch("gs://bucket/a?b", {"GCS_ENDPOINT": gcs.url}, **LLM)
    assert pod.files() == expected


def test_a_directory_in_a_pvc(pod, site):
    expected = contents(tiny_vila(site / "m"))
    pod.fetch("pvc://claim/m", claim_directory=str(site), **LLM)
    assert pod.files() == expected


class Unlistable(FileServer):
    """Like S3 to a reader without ListBucket, it does not tell an absent key from a forbidden one."""

    def answer(self, request):
        reply = super().answer(request)
        return Reply(403) if reply.status == 404 else reply


def test_s3_must_say_that_an_optional_file_is_absent(pod, site, web):
    expected = contents(tiny_llama(site / "bucket/m"))
    keys = {"AWS_ACCESS_KEY_ID": "tenant", "AWS_SECRET_ACCESS_KEY": "sesame"}
    pod.fetch("s3://bucket/m", keys | {"AWS_ENDPOINT_URL": web.url}, **LLM)
    assert pod.files() == expected
    with Unlistable(site) as s3:
        assert pod.reason("s3://bucket/m", keys | {"AWS_ENDPOINT_URL": s3.url}, **LLM) is Reason.SOURCE_UNAUTHORIZED


def test_sha256_is_the_digest_of_all_the_files(pod, site, web):
    tiny_llama(site)
    digest = pod.fetch(web.url, **LLM).digest
    assert pod.fetch(web.url, sha256=digest.upper(), **LLM).digest == digest

    write_weights(site / "model.safetensors", "other", (2, 2))
    assert pod.reason(web.url, sha256=digest, **LLM) is Reason.CHECKSUM_MISMATCH
    assert pod.reason(web.url, digest=digest, **LLM) is Reason.SOURCE_CHANGED


def test_a_failure_leaves_no_files(pod, site, web):
    assert pod.reason(web.url, **LLM) is Reason.SOURCE_NOT_FOUND
    weights = tiny_llama(site) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert pod.reason(web.url, **LLM) is Reason.CORRUPT_CHECKPOINT


def test_a_chat_template_comes_too_and_changes_neither_an_engine_nor_what_was_pinned_without_it(pod, site, web):
    tiny_llama(site / "m")
    without = pod.fetch(f"{web.url}/m", **LLM).digest
    (site / "m/chat_template.jinja").write_text("{{ messages }}")
    fetched = pod.fetch(f"{web.url}/m", sha256=without, **LLM)
    assert "chat_template.jinja" in pod.files()
    assert fetched.digest != without
    assert fetched.model_digest == without
    assert pod.fetch(f"{web.url}/m", digest=without, **LLM).digest == without
    assert "chat_template.jinja" not in pod.files()
    assert pod.reason(f"{web.url}/m", expected_digest=without, **LLM) is Reason.CHECKSUM_MISMATCH


@pytest.mark.parametrize(
    ("options", "reason"), [({"maxSeqLen": 5000}, "TokenLimitExceeded"), ({"backend": "tensorrt"}, "UnsupportedModel")]
)
def test_the_spec_and_the_runtime_decide_before_the_weights_are_fetched(pod, site, web, options, reason):
    tiny_llama(site / "m")
    intent = {"options": options, "runtimes": [{"tritonImage": "triton", "tensorrtLlmVersion": "1.3.0"}]}
    assert pod.reason(f"{web.url}/m", intent=intent, **LLM) == reason
    assert "/m/model.safetensors" not in web.gets
