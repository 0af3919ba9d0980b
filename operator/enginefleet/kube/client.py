"""The few API calls that enginefleet makes, on plain JSON."""

import copy
import json
import os
import random
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import Any, Self

import urllib3
import yaml
from kubernetes import config
from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import DynamicApiError
from kubernetes.stream.ws_client import portforward_call
from pydantic_core import from_json

from enginefleet.api.schema import Json, Metadata
from enginefleet.kube.kinds import POD, Kind

_TIMEOUT_SECONDS = 30
_WRITE_SECONDS = 20  # less than a webhook may take, so that one that hangs is reported within half a minute
_WATCH_SECONDS = 300
_PAGE_SIZE = 50
_LONGEST_RETRY_AFTER_SECONDS = 40  # API Priority and Fairness asks for 32 at most
_RETRY_429_SECONDS = 60
_DRY_RUN = (("dryRun", "All"), ("fieldValidation", "Strict"))


class ApiError(Exception):
    """A failed request. `status` is None if no answer came. `retry_after`, in seconds, is above 0 only for a 429."""

    def __init__(self, status: int | None, message: str, retry_after: float = 0, causes: Sequence[Json] = ()) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after
        self.causes = causes  # for an invalid object, each `field` at fault with its `message`


class Kube:
    """A client of the API server, which raises `ApiError` for every failure."""

    def __init__(self, context: str | None = None, kubeconfig: str | None = None) -> None:
        """Connects as kubectl would, or else as the pod's service account."""
        settings = Configuration()
        self.default_namespace = "default"
        try:
            try:
                config.load_kube_config(kubeconfig, context, settings)
                contexts, current = config.list_kube_config_contexts(kubeconfig)
                chosen = next((entry for entry in contexts if entry["name"] == context), current)
                self.default_namespace = chosen["context"].get("namespace", "default")
            except config.ConfigException:
                if context or kubeconfig or "KUBERNETES_SERVICE_HOST" not in os.environ:
                    raise
                config.load_incluster_config(settings)
        except config.ConfigException as error:
            raise ApiError(None, f"no kubeconfig and no service account is usable: {error}") from error
        except (yaml.YAMLError, UnicodeError, TypeError, AttributeError) as error:
            raise ApiError(None, f"the kubeconfig cannot be read: {error}") from error
        # urllib3 would sleep for as long as a 429 says, and only for some verbs.
        settings.retries = urllib3.Retry(1, respect_retry_after_header=False)
        settings.connection_pool_maxsize = 48
        # Every path is known, so discovery would only cost requests and a cache file.
        self._client = DynamicClient(ApiClient(settings), discoverer=lambda *_: None)
        self._retry_429_seconds = _RETRY_429_SECONDS

    def without_waiting(self) -> Self:
        """Returns a client on the same connections that raises a 429 at once, for the caller to retry later.

        It is for shared threads, and for writes that must not be sent after the writer's lease has expired.
        """
        client = copy.copy(self)
        client._retry_429_seconds = 0
        return client

    def get(self, kind: Kind, namespace: str, name: str) -> Json | None:
        try:
            return self._json("get", kind.path(namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def pages(self, kind: Kind, namespace: str = "", **selectors: str | None) -> Iterator[Json]:
        token = None
        while True:
            page = self._json("get", kind.path(namespace), limit=_PAGE_SIZE, _continue=token, **selectors)
            selectors.pop("resource_version", None)  # the token holds it from here on
            yield page
            if not (token := page["metadata"].get("continue")):
                return

    def list(self, kind: Kind, namespace: str = "", **selectors: str | None) -> Iterator[Json]:
        return (item for page in self.pages(kind, namespace, **selectors) for item in page["items"])

    def follow(self, kind: Kind, name: str) -> Iterator[Json]:
        """Yields one cluster-scoped object and then each update to it, for five minutes or until it is deleted."""
        selector = f"metadata.name={name}"
        listed = next(self.pages(kind, field_selector=selector))
        yield from listed["items"]
        if not listed["items"]:
            return
        response = self._request(
            "get",
            kind.path(),
            watch=True,
            field_selector=selector,
            resource_version=listed["metadata"]["resourceVersion"],
            timeout_seconds=_WATCH_SECONDS,
            _request_timeout=(_TIMEOUT_SECONDS, _WATCH_SECONDS + _TIMEOUT_SECONDS),
        )
        try:
            for event in map(json.loads, response):
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                if event["type"] == "DELETED":
                    return
                yield event["object"]
        except (urllib3.exceptions.HTTPError, ValueError, KeyError) as error:
            raise ApiError(None, f"the watch broke off: {error}") from error
        finally:
            response.close()

    def create(self, kind: Kind, body: Json) -> Json:
        return self._json("post", kind.path(body["metadata"].get("namespace", "")), body=body)

    def apply(self, kind: Kind, body: Json, manager: str) -> Json:
        path = kind.path(body["metadata"].get("namespace", ""), body["metadata"]["name"])
        content_type = "application/apply-patch+yaml"
        return self._json(
            "patch", path, body=body, content_type=content_type, field_manager=manager, force_conflicts=True
        )

    def dry_run_create(self, kind: Kind, body: Json) -> Json:
        """Returns what `create` would store, or raises what it would. Unknown fields are refused."""
        return self._json("post", kind.path(body["metadata"]["namespace"]), body=body, query_params=[*_DRY_RUN])

    def dry_run_patch(self, kind: Kind, metadata: Json, patch: Sequence[Json]) -> Json:
        """Returns what a JSON patch would store, or raises what it would. Unknown fields are refused."""
        path, content_type = kind.path(metadata["namespace"], metadata["name"]), "application/json-patch+json"
        return self._json("patch", path, body=patch, content_type=content_type, query_params=[*_DRY_RUN])

    def dry_run_apply(self, kind: Kind, body: Json, manager: str) -> Json:
        """Returns what `apply` would store, or raises what it would."""
        path = kind.path(body["metadata"]["namespace"], body["metadata"]["name"])
        options = {"field_manager": manager, "force_conflicts": True, "query_params": [*_DRY_RUN]}
        return self._json("patch", path, body=body, content_type="application/apply-patch+yaml", **options)

    def merge(self, kind: Kind, namespace: str, name: str, patch: Json, subresource: str = "") -> Json:
        path = kind.path(namespace, name) + subresource
        return self._json("patch", path, body=patch, content_type="application/merge-patch+json")

    def patch(self, kind: Kind, namespace: str, name: str, operations: Sequence[Json], subresource: str = "") -> Json:
        """Sends a JSON patch, which costs the API server less than a merge patch if it replaces a large field."""
        path = kind.path(namespace, name) + subresource
        return self._json("patch", path, body=[*operations], content_type="application/json-patch+json")

    def set_status(self, kind: Kind, metadata: Metadata, value: Json, below: str = "") -> Json:
        """Replaces the status of the object with this UID, or the part of the status at the JSON pointer `below`."""
        patch: list[Json] = [
            {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
            {"op": "add", "path": f"/status{below}", "value": value},
        ]
        return self.patch(kind, metadata.namespace, metadata.name, patch, "/status")

    def delete(self, kind: Kind, namespace: str, name: str, uid: str) -> None:
        """Deletes the object with this UID. It is no error if it is gone, or if another has taken its name."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        try:
            self._json("delete", kind.path(namespace, name), body=options)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def document(self, path: str) -> Json:
        """Returns the JSON at a path that is no resource, such as /version."""
        return self._json("get", path)

    def read(self, path: str, headers: dict[str, str]) -> bytes:
        try:
            content: bytes = self._request("get", path, header_params={"Accept": "*/*", **headers}).data
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(None, f"the API server's answer broke off: {error}") from error
        return content

    def log(self, namespace: str, pod: str, query: Mapping[str, object]) -> Iterator[bytes]:
        """Yields the lines of a container's log as they come. `query` is a PodLogOptions."""
        response = self._request(
            "get",
            f"{POD.path(namespace, pod)}/log",
            query_params=[(key, value) for key, value in query.items() if value is not None],
            header_params={"Accept": "*/*"},
            _request_timeout=(_TIMEOUT_SECONDS, None if query.get("follow") else _TIMEOUT_SECONDS),
        )
        try:
            yield from response
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(None, f"the API server's answer broke off: {error}") from error
        finally:
            response.close()

    @contextmanager
    def port_forward(self, namespace: str, pod: str, port: int) -> Iterator[socket.socket]:
        """Opens one connection to a port of the pod. If it breaks, the error gives the kubelet's explanation."""
        api, path = self._client.client, f"{POD.path(namespace, pod)}/portforward"
        _, url, headers, *_ = api.param_serialize(
            "GET", path, query_params=[("ports", port)], auth_settings=["BearerToken"]
        )
        try:
            tunnel = portforward_call(
                api.configuration, "GET", url, headers=headers, query_params=[("ports", str(port))]
            )
        except ApiException as error:
            raise _refused_tunnel(pod, error) from error
        with closing(tunnel):
            try:
                yield tunnel.socket(port)
            except OSError as error:
                if message := tunnel.error(port):
                    raise ApiError(None, f"the port-forward to pod {pod} broke off: {message}") from error
                raise

    def _json(self, method: str, path: str, **options: object) -> Json:
        response = self._request(method, path, **options)
        try:
            answer: Json = from_json(response.data)  # twice as fast as `json`
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(None, f"the API server's answer broke off: {error}") from error
        except ValueError as error:
            raise ApiError(None, f"the answer is not JSON, so it may be a proxy's: {response.data[:80]!r}") from error
        return answer

    def _request(self, method: str, path: str, **options: object) -> Any:
        """Sends a request, and retries after a 429. That is safe for any verb, since the server did nothing."""
        deadline = time.monotonic() + self._retry_429_seconds
        while True:
            try:
                return self._send(method, path, **options)
            except ApiError as error:
                # Agents that were turned away together must not all come back together.
                pause = error.retry_after * random.uniform(1, 1.25)
                if not pause or time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)

    def _send(self, method: str, path: str, **options: object) -> Any:
        options.setdefault("_request_timeout", _TIMEOUT_SECONDS if method == "get" else _WRITE_SECONDS)
        try:
            return self._client.request(method, path, serialize=False, **options)
        except DynamicApiError as error:
            raise ApiError(error.status or None, _explanation(error), _retry_after(error), _causes(error)) from error
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            where = self._client.client.configuration.host
            raise ApiError(None, f"the API server did not answer at {where}: {cause.__cause__ or cause}") from error


def _explanation(error: DynamicApiError) -> str:
    try:
        return str(error.summary())
    except (ValueError, AttributeError):  # a proxy's page, which called itself JSON
        return f"{error.status} {error.reason}"


def _causes(error: DynamicApiError) -> list[Json]:
    try:
        return list(json.loads(error.body or "")["details"]["causes"])
    except (ValueError, KeyError, TypeError):
        return []


def _retry_after(error: DynamicApiError) -> float:
    if error.status != HTTPStatus.TOO_MANY_REQUESTS:
        return 0
    asked = (error.headers or {}).get("Retry-After", "")
    # A proxy may name a date, nothing, or a day.
    return min(max(float(asked), 1), _LONGEST_RETRY_AFTER_SECONDS) if asked.isdecimal() else 1


def _refused_tunnel(pod: str, error: ApiException) -> ApiError:
    handshake = error.__context__
    try:
        message = json.loads(getattr(handshake, "resp_body", None) or "")["message"]
    except (ValueError, KeyError):
        message = error.reason
    return ApiError(getattr(handshake, "status_code", None), f"cannot forward a port of pod {pod}: {message}")
