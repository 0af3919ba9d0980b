"""Stand-ins for ECR, Artifact Registry and ACR, and for the services that give a pod its identity.

One server answers for every host name, which a test resolves to it. The images come from a real registry.
"""

import base64
import json
import re
from urllib.parse import parse_qsl, urlsplit

from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server
from tests.servers.registry import RegistryServer

POD_TOKEN = "projected-token-of-the-pod"
AZURE_TENANT, AZURE_CLIENT = "our-directory", "our-application"
GOOGLE_METADATA = "metadata.test"

_ROLE_KEY, _ROLE_SESSION = "ASIAOFTHEROLE", "session-of-the-role"
_ENTRA_TOKEN = "token-from-entra"
_ROLE = f"""<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>{_ROLE_KEY}</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>
<SessionToken>{_ROLE_SESSION}</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""


class Clouds(Server):
    """Anyone may pull from `public/`, but at ECR. Signatures are not checked: only whose they are, and for what."""

    def __init__(self, registry: RegistryServer, tls: PrivateAuthority | None) -> None:
        super().__init__(tls=tls)
        self._registry = registry
        self.issued: list[str] = []
        self.logins: set[str] = set()
        """The pairs of USER:PASSWORD that are valid."""
        self.overrides: dict[str, Reply] = {}
        """Replies that replace the usual ones, by host and path."""
        self.realm: str | None = None

    def hosts(self) -> set[str]:
        return {request.headers["Host"] for request in self.requests}

    def answer(self, request: Request) -> Reply:
        host, form = request.headers["Host"], dict(parse_qsl(request.body.decode()))
        if reply := self.overrides.get(host + request.path):
            return reply
        if host.startswith("sts."):
            return Reply(200, _ROLE.encode()) if form.get("WebIdentityToken") == POD_TOKEN else Reply(403)
        if request.headers["X-Amz-Target"]:
            return self._ecr_password(request)
        if host == GOOGLE_METADATA:
            return self._metadata(request)
        if host.startswith("login."):
            return self._entra(request, form)
        if request.path == "/oauth2/exchange":
            if form != {"grant_type": "access_token", "service": host, "tenant": AZURE_TENANT} | {
                "access_token": _ENTRA_TOKEN
            }:
                return Reply(401)
            return _json({"refresh_token": self._issue("00000000-0000-0000-0000-000000000000")})
        return self._token(request) if request.path.endswith("/token") else self._pull(request)

    def _issue(self, user: str) -> str:
        self.issued.append(password := f"cloud-password-{len(self.issued)}")
        self.logins.add(f"{user}:{password}")
        return password

    def _ecr_password(self, request: Request) -> Reply:
        key, region = re.search(r"Credential=(\w+)/\d+/([\w-]+)/ecr/", request.headers["Authorization"]).groups()
        is_role = (key, request.headers["X-Amz-Security-Token"]) == (_ROLE_KEY, _ROLE_SESSION)
        if not (is_role or key == "AKIAOFAUSER") or f".{region}." not in request.headers["Host"]:
            return _json({"__type": "UnrecognizedClientException", "message": f"not {key}"}, 400)
        token = base64.b64encode(f"AWS:{self._issue('AWS')}".encode()).decode()
        return _json({"authorizationData": [{"authorizationToken": token, "expiresAt": 4e9}]})

    def _metadata(self, request: Request) -> Reply:
        if request.headers["Metadata-Flavor"] != "Google":
            return Reply(403)
        if request.path.endswith("/token"):
            return _json({"access_token": self._issue("oauth2accesstoken"), "expires_in": 3600})
        return _json({"email": "reader@tests.invalid", "scopes": []})

    def _entra(self, request: Request, form: dict[str, str]) -> Reply:
        expected = {
            "grant_type": "client_credentials",
            "client_id": AZURE_CLIENT,
            "client_assertion": POD_TOKEN,
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "scope": "https://containerregistry.azure.net/.default",
        }
        if (request.method, request.path, form) != ("POST", f"/{AZURE_TENANT}/oauth2/v2.0/token", expected):
            return _json({"error": "invalid_client", "error_description": "AADSTS700213: no match.\r\nTrace"}, 401)
        return _json({"access_token": _ENTRA_TOKEN})

    def _token(self, request: Request) -> Reply:
        """A token stands for its login, so that both run out together."""
        if not (login := request.headers["Authorization"]):
            scope = dict(parse_qsl(urlsplit(request.target).query))["scope"]
            return _json({"token": "anyone"}) if ":public/" in scope else Reply(403)
        return _json({"token": login.split()[1]}) if self._is_valid(login) else Reply(401)

    def _pull(self, request: Request) -> Reply:
        host, login = request.headers["Host"], request.headers["Authorization"] or ""
        is_ecr = ".dkr" in host
        is_public = login == "Bearer anyone" and request.path.startswith("/v2/public/")
        if is_public or (login.startswith("Basic" if is_ecr else "Bearer") and self._is_valid(login)):
            reply = self._registry.get(request.path, request.headers["Accept"])
            return Reply(reply.status_code, reply.content)
        if is_ecr:
            return Reply(403) if login else Reply(401, headers={"WWW-Authenticate": f'Basic realm="https://{host}/"'})
        realm = self.realm or f"https://{host}/{'oauth2' if 'azurecr' in host else 'v2'}/token"
        return Reply(401, headers={"WWW-Authenticate": f'Bearer realm="{realm}",service="{host}"'})

    def _is_valid(self, authorization: str) -> bool:
        return authorization.split()[1] in {base64.b64encode(pair.encode()).decode() for pair in self.logins}


def _json(content: object, status: int = 200) -> Reply:
    return Reply(status, json.dumps(content).encode(), {"Content-Type": "application/json"})
