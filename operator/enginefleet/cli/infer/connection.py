"""Posts requests through a port-forward, and turns each way to get no answer into a message."""

import http.client
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

import click

from enginefleet.api.model import InferenceModel
from enginefleet.api.schema import Json
from enginefleet.cli.infer import protocol
from enginefleet.cli.infer.headers import HOW_TO_GIVE_A_TOKEN, RELEASE_HEADER, CallHeaders
from enginefleet.cli.infer.target import ForwardTarget
from enginefleet.kube.client import Kube


@dataclass(frozen=True)
class Connection:
    """It speaks plain HTTP, as a router does on loopback also with TLS. The port-forward itself is encrypted."""

    kube: Kube
    model: InferenceModel
    target: ForwardTarget
    headers: CallHeaders
    timeout: int

    @contextmanager
    def post(self, path: str, body: bytes, headers: dict[str, str]) -> Iterator[http.client.HTTPResponse]:
        model, target = self.model, self.target
        try:
            with self.kube.port_forward(model.namespace, target.pod, target.pod_port) as tunnel:
                tunnel.settimeout(self.timeout)
                connection = http.client.HTTPConnection(model.short_name, target.service_port)
                connection.sock = tunnel
                with suppress(BrokenPipeError):  # a router refuses a large request before it has all of it
                    connection.request("POST", path, body, headers | self.headers.to_send())
                with connection.getresponse() as response:
                    self._check(response)
                    yield response
        except TimeoutError as error:
            hint = f"Raise --timeout, or see `enginefleet explain {model.name} -n {model.namespace}`"
            raise click.ClickException(f"pod {target.pod} did not answer in {self.timeout} s. {hint}") from error
        except (OSError, http.client.HTTPException) as error:
            raise click.ClickException(f"the connection to pod {target.pod} broke off: {error}") from error

    def origin(self, response: http.client.HTTPResponse) -> Json:
        """Returns the release that answered and, with the access log, the request's ID in it."""
        release = self.target.release or response.getheader(RELEASE_HEADER)
        return {"release": release, "requestId": response.getheader("x-request-id")}

    def _check(self, response: http.client.HTTPResponse) -> None:
        release, asked = self.origin(response)["release"], self.headers.release
        if response.status == HTTPStatus.UNAUTHORIZED:
            secret = self.model.spec.access.token_secret_name
            raise click.ClickException(
                f"{self.model.name} does not accept the token. It must be in the Secret {secret}, from which a new one"
                " takes up to two minutes to reach the routers"
                if self.headers.token and secret
                else f"{self.model.name} takes a token. {HOW_TO_GIVE_A_TOKEN}"
            )
        if response.status != HTTPStatus.OK:
            who = f"release {release}" if release and self.target.is_router else f"pod {self.target.pod}"
            raise click.ClickException(f"{who} answered {response.status}: {protocol.error_message(response.read())}")
        if asked not in (None, release):
            raise click.ClickException(
                f"the answer is not known to be from release {asked}: pod {self.target.pod} is an earlier version's"
                " router, which cannot choose one. Try again when the upgrade has replaced it"
            )


def describe_origin(origin: Json) -> str:
    request = f", request ID {origin['requestId']}" if origin["requestId"] else ""
    return f"Release {origin['release'] or 'unknown'}{request}."
