"""The router serves a Secret's certificate, and follows it."""

import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, NoEncryption, PrivateFormat

from tests.router.stage import request, stub, until
from tests.router.test_tokens import ROUTING, bearer, guarded, losing_no_request
from tests.servers.authority import PrivateAuthority


def self_signed(key=None, days=(-1, 1), form=PrivateFormat.PKCS8, encryption=None):
    key, name = key or ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=model.test")
    start, end = (datetime.now(UTC) + timedelta(days=each) for each in days)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), start, end)
    return {
        "tls.crt": builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode(),
        "tls.key": key.private_bytes(Encoding.PEM, form, encryption or NoEncryption()).decode(),
    }


def serves(router, keys, port=8000, name=None):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        socket.create_connection((router.address, port)) as plain,
        context.wrap_socket(plain, server_hostname=name) as tls,
    ):
        return tls.getpeercert(binary_form=True) == x509.load_pem_x509_certificate(
            keys["tls.crt"].encode()
        ).public_bytes(Encoding.DER)


def test_a_certificate_is_renewed_with_no_lost_request(stage):
    authority, address = PrivateAuthority(), stage.unused_address()

    def issued():
        certificate, key = authority.issue(address)
        return {"tls.crt": f"{certificate}\n{authority.pem}", "tls.key": key}

    _, router = guarded(stage, address=address, tls=issued(), tokens={"shop": "secret"})
    with pytest.raises(ConnectionError):
        router.call()
    router.trusted = authority.pem
    with losing_no_request(router, lambda: bearer("secret")):
        for _ in range(3):
            router.mount("tls", keys := issued())
            until(lambda keys=keys: serves(router, keys) and serves(router, keys, 8001))
    assert router.ask(bearer("secret"), body=bytes(20 << 20)).text == f"a {20 << 20}"
    with router.grpc() as channel:
        assert stub(channel).ModelInfer(request(20 << 20), metadata=[*bearer("secret").items()]).id == f"a {20 << 20}"
    assert (router.call()[0], router.loopback.call()[0]) == (401, 401)
    assert router.loopback.ask(bearer("secret")).status == 200
    assert router.secret("tls").problem is None
    router.terminate()


def test_any_usual_key_is_served_and_a_bad_renewal_leaves_the_last_good_one(stage):
    router = stage.router(ROUTING, tls=self_signed())
    older_form, rsa_key = PrivateFormat.TraditionalOpenSSL, rsa.generate_private_key(65537, 2048)
    for good in (self_signed(rsa_key), self_signed(form=older_form), self_signed(rsa_key, form=older_form)):
        router.mount("tls", {key: "\ufeff" + text.replace("\n", "\r\n") for key, text in good.items()})
        until(lambda good=good: serves(router, good))
        assert all(serves(router, good, name=name) for name in ("model.test", "other.test", "placeholder.invalid"))
    other = self_signed()
    for bad, detail in [
        (other | {"tls.key": good["tls.key"]}, "tls.key is not the key of the first certificate"),
        (other | {"tls.crt": "text\n\ndisable frontend clients\n"}, "tls.crt holds no certificate"),
        (self_signed(encryption=BestAvailableEncryption(b"x")), "tls.key holds no unencrypted private key"),
        (other | {"tls.crt": other["tls.crt"].replace("MII", "AAA", 1)}, "tls.crt or tls.key cannot be decoded"),
        ({"tls.crt": other["tls.crt"]}, "tls.key holds no unencrypted private key"),
        (other | {"tls.crt": other["tls.crt"] * 50}, "tls.crt and tls.key have over"),
        (self_signed(days=(-2, -1)), "tls.crt expired at"),
        (self_signed(days=(1, 2)), "tls.crt is not valid before"),
        ({}, "it does not exist"),
    ]:
        router.mount("tls", bad)
        until(lambda detail=detail: router.secret("tls").detail.startswith(detail))
        state = router.secret("tls")
        assert (state.problem, state.usable) == ("malformed" if bad else "missing", True)
        assert serves(router, good)
    router.mount("tls", other)
    until(lambda: serves(router, other) and not router.secret("tls").problem)


def test_a_certificate_that_expires_is_reported(stage):
    router = stage.router(ROUTING, tls=self_signed(days=(-1, 4 / 86400)))
    assert router.secret("tls").usable
    until(lambda: not router.secret("tls").usable)
    assert router.secret("tls").detail.startswith("tls.crt expired at")
    assert router.probe("/ready") == 200


@pytest.mark.parametrize(("keys", "problem"), [({}, "missing"), ({"tls.crt": "x", "tls.key": "y"}, "malformed")])
def test_without_a_certificate_nothing_is_served(stage, keys, problem):
    _, router = guarded(stage, tls=keys)
    assert (router.secret("tls").problem, router.secret("tls").usable, router.probe("/ready")) == (problem, False, 503)
    good = self_signed()
    for attempt in (router.call, lambda: serves(router, good)):
        with pytest.raises((ConnectionError, ssl.SSLEOFError)):
            attempt()
    router.mount("tls", good)
    until(lambda: router.probe("/ready") == 200)
    assert serves(router, good)
