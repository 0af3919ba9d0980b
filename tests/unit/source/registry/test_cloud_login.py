"""oci:// with the pod's cloud identity. Every name leads to a stand-in on loopback, or does not resolve."""

import base64
import socket

import pytest
from google.auth.compute_engine import _metadata

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Reason
from enginefleet.source.credentials import settings
from tests.servers import clouds as stand_ins
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply
from tests.servers.clouds import Clouds
from tests.servers.gcs import GcsServer
from tests.servers.registry import PASSWORD, USER, docker_config
from tests.unit.source.models import WEIGHTS, model_bytes

FILES = {"model.onnx": model_bytes("w"), "w": WEIGHTS}
ECR, GOOGLE, ACR = "123456789012.dkr.ecr.eu-west-1.amazonaws.com", "europe-docker.pkg.dev", "team.azurecr.io"
ECR_API, ENTRA = "api.ecr.eu-west-1.amazonaws.com", "login.microsoftonline.com"
VARIANTS = (
    *("123456789012.dkr-ecr.eu-west-1.on.aws", "123456789012.dkr.ecr-fips.us-east-2.amazonaws.com"),
    *("123456789012.dkr.ecr.cn-north-1.amazonaws.com.cn", "gcr.io", "eu.gcr.io", "team-a1b2.azurecr.io"),
)
LOOKALIKES = (
    *(f"{host}.other.test" for host in (ECR, GOOGLE, ACR)),
    *("123456789012.dkr.ecr.s3.amazonaws.com", "123456789012.dkr.ecr.s3-eu-west-1.amazonaws.com"),
    *("notgcr.io", "teamazurecr.io", "team.azurecr.cn"),
)
SERVICES = (
    *(ECR_API, "api.ecr.cn-north-1.amazonaws.com.cn", "ecr.eu-west-1.api.aws", "api.ecr.eu-west-1.api.aws"),
    *("ecr-fips.us-east-2.amazonaws.com", "api.ecr-fips.us-east-2.amazonaws.com"),
    *("sts.eu-west-1.amazonaws.com", "sts.us-east-2.amazonaws.com", "sts.cn-north-1.amazonaws.com.cn", ENTRA),
)
NAMES = (ECR, GOOGLE, ACR, *VARIANTS, *LOOKALIKES, *SERVICES, "other.test")
AUTHORITY = PrivateAuthority(*NAMES)
TRUST = {"ca.crt": AUTHORITY.pem}
EACH = pytest.mark.parametrize("host", [ECR, GOOGLE, ACR], ids=["ecr", "google", "acr"])


@pytest.fixture(scope="module", autouse=True)
def _images(registry):
    for name in ("team/net:1", "public/net:1"):
        registry.push_artifact(name, FILES)


@pytest.fixture
def clouds(registry, dns, monkeypatch):
    monkeypatch.setattr(settings, "_default_roots", list)  # each connection would load them all
    with Clouds(registry, AUTHORITY) as secure, Clouds(registry, None) as plain:
        plain.requests, plain.issued, plain.logins = secure.requests, secure.issued, secure.logins
        plain.overrides = secure.overrides
        dns.update(dict.fromkeys((*NAMES, stand_ins.GOOGLE_METADATA), "127.0.0.1"))
        resolve, ports = socket.getaddrinfo, {443: secure.port, 8443: secure.port, 80: plain.port}
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda host, port, *rest: resolve(host, ports.get(port, port), *rest)
        )
        yield secure


@pytest.fixture
def identity(clouds, monkeypatch, tmp_path):
    """What EKS, GKE and AKS give a pod, all at once."""
    (token := tmp_path / "projected").write_text(stand_ins.POD_TOKEN)
    variables = {
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/reader",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(token),
        "AZURE_AUTHORITY_HOST": f"https://{ENTRA}/",
        "AZURE_TENANT_ID": stand_ins.AZURE_TENANT,
        "AZURE_CLIENT_ID": stand_ins.AZURE_CLIENT,
        "AZURE_FEDERATED_TOKEN_FILE": str(token),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(_metadata, "is_on_gce", lambda *_, **__: True)
    monkeypatch.setattr(_metadata, "_GCE_METADATA_HOST", stand_ins.GOOGLE_METADATA)


@pytest.mark.parametrize("host", [ECR, GOOGLE, ACR, *VARIANTS])
def test_the_pods_identity_pulls_and_no_password_is_stored(pod, clouds, identity, tmp_path, host):
    fetched = pod.fetch(f"oci://{host}/team/net:1", TRUST)
    assert pod.files() == FILES
    assert len(clouds.issued) == 1
    kept = b"".join([fetched.model_dump_json().encode(), *(p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())])
    [login] = clouds.logins
    assert clouds.issued[0].encode() not in kept
    assert base64.b64encode(login.encode()) not in kept


@EACH
def test_a_password_that_runs_out_during_the_download_is_replaced(pod, clouds, identity, monkeypatch, host):
    def answer(request):
        reply = Clouds.answer(clouds, request)
        if "/manifests/" in request.path and reply.status == 200:
            clouds.logins.clear()
        return reply

    monkeypatch.setattr(clouds, "answer", answer)
    pod.fetch(f"oci://{host}/team/net:1", TRUST)
    assert pod.files() == FILES
    assert len(clouds.issued) == 2


@EACH
def test_a_pull_secret_comes_first_and_the_identity_after_a_stale_one(pod, clouds, identity, host):
    clouds.logins.add(f"{USER}:{PASSWORD}")
    pod.fetch(f"oci://{host}/team/net:1", TRUST | {".dockerconfigjson": docker_config(host)})
    assert clouds.hosts() == {host}
    pod.fetch(f"oci://{host}/team/net:1", TRUST | {".dockerconfigjson": docker_config(host, "yesterdays")})
    assert pod.files() == FILES
    assert len(clouds.issued) == 1


@pytest.mark.parametrize("host", [GOOGLE, ACR])
def test_a_public_image_asks_for_no_identity(pod, clouds, identity, host):
    pod.fetch(f"oci://{host}/public/net:1", TRUST)
    assert pod.files() == FILES
    assert clouds.hosts() == {host}
    assert clouds.issued == []


@pytest.mark.parametrize("host", [*LOOKALIKES, f"{ECR}:8443", f"{GOOGLE}:8443", f"{ACR}:8443"])
def test_no_other_host_gets_a_clouds_token(pod, clouds, identity, host):
    assert pod.reason(f"oci://{host}/team/net:1", TRUST) is Reason.SOURCE_UNAUTHORIZED
    assert clouds.hosts() == {host}
    assert clouds.issued == []


@EACH
def test_no_token_travels_without_tls(pod, clouds, identity, host):
    assert pod.reason(f"oci://{host}/team/net:1", TRUST | {"OCI_HTTP_REGISTRIES": host}) is Reason.SOURCE_UNAUTHORIZED
    assert clouds.hosts() == {host}
    assert clouds.issued == []


@pytest.mark.parametrize(("host", "realm"), [(GOOGLE, "other.test"), (GOOGLE, ACR), (ACR, GOOGLE), (ACR, "other.test")])
def test_a_token_server_outside_the_cloud_gets_no_token(pod, clouds, identity, host, realm):
    clouds.realm = f"https://{realm}/token"
    assert pod.reason(f"oci://{host}/team/net:1", TRUST) is Reason.SOURCE_UNAUTHORIZED
    assert [request.headers["Authorization"] for request in clouds.requests] == [None, None]


@pytest.mark.parametrize(
    ("host", "step"),
    [
        (ACR, f"{ENTRA}/{stand_ins.AZURE_TENANT}/oauth2/v2.0/token"),
        (ACR, f"{ACR}/oauth2/exchange"),
        (ACR, f"{ACR}/oauth2/token"),
        (GOOGLE, f"{GOOGLE}/v2/token"),
    ],
)
def test_a_redirect_takes_no_token_along(pod, clouds, identity, host, step):
    clouds.overrides[step] = Reply(307, headers={"Location": "https://other.test/token?scope=x"})
    pod.failure(f"oci://{host}/team/net:1", TRUST)
    assert not any(r.body or r.headers["Authorization"] for r in clouds.requests if r.headers["Host"] == "other.test")


@EACH
def test_the_policy_need_not_list_the_identity_services(pod, clouds, identity, host):
    pod.fetch(f"oci://{host}/team/net:1", TRUST, policy=SourcePolicy(allow_local_addresses=True, hosts=[host]))
    assert pod.files() == FILES


@pytest.mark.parametrize(("host", "cloud"), [(ECR, "AWS"), (GOOGLE, "Google Cloud"), (ACR, "Azure")])
def test_a_pod_with_no_identity_is_told_of_both_ways(pod, clouds, host, cloud):
    failure = pod.failure(f"oci://{host}/team/net:1", TRUST)
    assert failure.reason is Reason.SOURCE_UNAUTHORIZED
    assert "imagePullSecrets" in failure.message
    assert f"no {cloud} identity (serviceAccountName)" in failure.message


@EACH
def test_an_identity_without_the_right_to_pull_is_named(pod, clouds, identity, host):
    clouds.overrides[f"{host}/v2/team/net/manifests/1"] = Reply(401, headers={"WWW-Authenticate": "Basic"})
    failure = pod.failure(f"oci://{host}/team/net:1", TRUST)
    assert failure.reason == Reason.SOURCE_UNAUTHORIZED
    assert len(clouds.issued) == 1
    assert "identity may not pull it" in failure.message


@pytest.mark.parametrize(
    ("host", "step", "reply", "reason", "words"),
    [
        (ECR, f"{ECR_API}/", Reply(400, b'{"__type": "AccessDeniedException"}'), "Unauthorized", "ecr:GetAuthoriz"),
        (ECR, f"{ECR_API}/", Reply(400, b'{"__type": "ThrottlingException"}'), "Unavailable", "Throttling"),
        (ECR, f"{ECR_API}/", Reply(200, b"{}"), "Unavailable", "no password"),
        (ECR, "sts.eu-west-1.amazonaws.com/", Reply(403, b"<a/>"), "Unauthorized", "the pod's AWS credentials"),
        (ACR, f"{ACR}/oauth2/exchange", Reply(401), "Unauthorized", "oauth2/exchange answered 401"),
        (ACR, f"{ACR}/oauth2/exchange", Reply(503), "Unavailable", "503"),
        (ACR, f"{ACR}/oauth2/exchange", Reply(200, b"<html>"), "Unavailable", "no token"),
        (
            GOOGLE,
            f"{stand_ins.GOOGLE_METADATA}/computeMetadata/v1/instance/service-accounts/default/token",
            Reply(403),
            "Unavailable",
            "cannot get a Google access token",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "." not in value else "",
)
def test_a_failed_login_has_its_cause(pod, clouds, identity, host, step, reply, reason, words):
    clouds.overrides[step] = reply
    failure = pod.failure(f"oci://{host}/team/net:1", TRUST)
    assert failure.reason == f"Source{reason}", failure.message
    assert words in failure.message, failure.message


def test_entras_refusal_is_quoted(pod, clouds, identity, monkeypatch):
    monkeypatch.setenv("AZURE_CLIENT_ID", "another")
    failure = pod.failure(f"oci://{ACR}/team/net:1", TRUST)
    assert failure.reason is Reason.SOURCE_UNAUTHORIZED
    assert failure.message.endswith("AADSTS700213: no match.")


def test_the_secrets_aws_keys_log_in_unless_they_are_another_stores(pod, clouds, identity):
    keys = TRUST | {"AWS_ACCESS_KEY_ID": "AKIAOFAUSER", "AWS_SECRET_ACCESS_KEY": "its-secret"}
    pod.fetch(f"oci://{ECR}/team/net:1", keys)
    assert clouds.hosts() == {ECR, ECR_API}
    clouds.requests.clear()
    pod.fetch(f"oci://{ECR}/team/net:1", keys | {"AWS_ENDPOINT_URL": "https://other.test"})
    assert not any("AKIAOFAUSER" in str(request.headers) for request in clouds.requests)
    assert "other.test" not in clouds.hosts()


def test_the_administrators_s3_endpoint_is_not_asked_for_ecrs_password(pod, clouds, identity, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://other.test")
    pod.fetch(f"oci://{ECR}/team/net:1", TRUST)
    assert "other.test" not in clouds.hosts()


def test_the_secrets_google_key_logs_in(pod, clouds):
    with GcsServer(token="from-the-key") as google:
        clouds.logins.add("oauth2accesstoken:from-the-key")
        pod.fetch(f"oci://{GOOGLE}/team/net:1", TRUST | {"service-account.json": google.service_account_key()})
    assert pod.files() == FILES
