import hashlib

import pytest

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.network.policy import check_host, is_local
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply
from tests.servers.files import FileServer
from tests.servers.proxy import ProxyServer
from tests.unit.source.models import write_model


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "169.254.1.1", "localhost", "a.localhost"),
        *("127.1", "2130706433", "0x7f000001", "0177.0.0.1", "0"),
        *("::1", "::", "fe80::1", "fe80::1%eth0", "fd00:ec2::254"),
        *("::ffff:127.0.0.1", "::ffff:a9fe:101", "::127.0.0.1", "64:ff9b::7f00:1"),
    ],
)
def test_local_addresses_in_any_spelling(host):
    assert is_local(host)


@pytest.mark.parametrize("host", ["10.0.0.1", "192.0.2.1", "::ffff:10.0.0.1", "fd12::1", "localhost.example"])
def test_private_and_public_addresses_are_not_local(host):
    assert not is_local(host)


@pytest.mark.parametrize("host", ["corp.test", "evilcorp.test", "a.corp.test.evil.test"])
def test_a_glob_matches_the_whole_host(host):
    policy = SourcePolicy(hosts=["*.Corp.test"])
    check_host(policy, "A.corp.test.")
    with pytest.raises(Failure, match="matches none"):
        check_host(policy, host)


@pytest.mark.parametrize("host", ["127.0.0.1", "models.test"])
def test_a_local_source_is_refused_by_default(pod, web, dns, host):
    dns["models.test"] = "127.0.0.1"
    assert pod.reason(f"http://{host}:{web.port}/m.onnx", policy=SourcePolicy()) is Reason.SOURCE_FORBIDDEN
    assert web.requests == []


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("host", ["127.0.0.1", "inner.test"])
def test_a_redirect_to_a_local_address_is_refused(pod, site, web, dns, monkeypatch, host, direct):
    dns["inner.test"] = "127.0.0.1"
    hosts = dict.fromkeys(("models.test", "inner.test"), "127.0.0.1")
    # Only through the administrator's proxy can a server on loopback pass for a remote one.
    with FileServer(site) as inner, ProxyServer(hosts=hosts) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", host if direct else "")
        web.next_replies = [Reply(302, headers={"Location": f"http://{host}:{inner.port}/m.onnx"})]
        reason = pod.reason(f"http://models.test:{web.port}/m.onnx", policy=SourcePolicy())
    assert reason == Reason.SOURCE_FORBIDDEN
    assert len(web.requests) == 1
    assert inner.requests == []


def test_a_tenants_proxy_may_not_be_local(pod, web):
    with ProxyServer(hosts={"models.test": "127.0.0.1"}) as proxy:
        uri = f"http://models.test:{web.port}/m.onnx"
        reason = pod.reason(uri, {"HTTP_PROXY": proxy.url}, policy=SourcePolicy())
    assert reason == Reason.SOURCE_FORBIDDEN
    assert proxy.requests == []


def test_hosts_are_checked_after_redirects(pod, site, web, dns):
    write_model(site / "m.onnx")
    dns["other.test"] = "127.0.0.1"
    web.next_replies = [Reply(302, headers={"Location": f"http://other.test:{web.port}/m.onnx"})]
    policy = SourcePolicy(hosts=["127.0.0.1"], allow_local_addresses=True)
    assert "other.test matches none" in pod.failure(f"{web.url}/m.onnx", policy=policy).message
    assert len(web.requests) == 1


def test_https_leads_to_plain_http_only_for_bytes_that_a_checksum_guards(pod, site, web):
    checksum, authority = hashlib.sha256(write_model(site / "m.onnx")).hexdigest(), PrivateAuthority()
    with FileServer(site, tls=authority) as secure:
        asked = {"uri": f"{secure.url}/m.onnx", "ca_bundle": authority.pem}
        downgrade = Reply(302, headers={"Location": f"{web.url}/m.onnx?signature=private"})
        secure.next_replies = [downgrade]
        failure = pod.failure(**asked)
        assert failure.reason == Reason.SOURCE_FORBIDDEN
        assert web.requests == []
        assert "digest" in failure.message
        assert "private" not in failure.message
        for guard in ("sha256", "expected_digest", "digest"):
            secure.next_replies = [downgrade]
            assert pod.fetch(**asked, **{guard: checksum}).digest == checksum

        # The model's checksum says nothing of its samples.
        secure.next_replies = [downgrade]
        samples = asked | {"uri": f"{web.url}/m.onnx", "samples_uri": f"{secure.url}/s.npz", "sha256": checksum}
        assert pod.reason(**samples) is Reason.SOURCE_FORBIDDEN


def test_schemes_are_checked_after_redirects(pod, site, web):
    policy = SourcePolicy(schemes=["https"], allow_local_addresses=True)
    assert pod.reason("pvc://claim/m.onnx", claim_directory=str(site), policy=policy) is Reason.SOURCE_FORBIDDEN
    authority = PrivateAuthority()
    with FileServer(site, tls=authority) as secure:
        secure.next_replies = [Reply(302, headers={"Location": f"{web.url}/m.onnx"})]
        reason = pod.reason(f"{secure.url}/m.onnx", ca_bundle=authority.pem, policy=policy)
    assert reason == Reason.SOURCE_FORBIDDEN
    assert web.requests == []
