"""The few API calls that enginefleet makes, on plain JSON."""

import json
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import urllib3
from kubernetes import config
from kubernetes.client import ApiClient, Configuration
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import DynamicApiError

from enginefleet.api.schema import Json, Metadata
from enginefleet.kube.kinds import Kind

_TIMEOUT_SECONDS = 30
_WRITE_SECONDS = 20  # less than a webhook may take, so that one that hangs is reported within half a minute
_WATCH_SECONDS = 300
_PAGE_SIZE = 50


class ApiError(Exception):
    """`status` is None where the API server did not answer."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


class Kube:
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
                if context or kubeconfig:
                    raise
                config.load_incluster_config(settings)
        except config.ConfigException as error:
            raise ApiError(None, f"no kubeconfig and no service account is usable: {error}") from error
        settings.retries = 1
        settings.connection_pool_maxsize = 48
        # Every path is known, so discovery would only cost requests and a cache file.
        self._client = DynamicClient(ApiClient(settings), discoverer=lambda *_: None)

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
        """Each state of one cluster-scoped object, from its present one, for some minutes or until it is gone."""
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

    def merge(self, kind: Kind, namespace: str, name: str, patch: Json, subresource: str = "") -> Json:
        path = kind.path(namespace, name) + subresource
        return self._json("patch", path, body=patch, content_type="application/merge-patch+json")

    def set_status(self, kind: Kind, metadata: Metadata, value: Json, below: str = "") -> Json:
        """Replace this very object's status, or the part of it at the JSON pointer `below`, whole."""
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
            {"op": "add", "path": f"/status{below}", "value": value},
        ]
        path = f"{kind.path(metadata.namespace, metadata.name)}/status"
        return self._json("patch", path, body=patch, content_type="application/json-patch+json")

    def delete(self, kind: Kind, namespace: str, name: str, uid: str) -> None:
        """Delete this very object. It is no error if it is gone, or if another has taken its name."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        try:
            self._json("delete", kind.path(namespace, name), body=options)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def read(self, path: str, headers: dict[str, str]) -> bytes:
        content: bytes = self._request("get", path, header_params={"Accept": "*/*", **headers}).data
        return content

    def _json(self, method: str, path: str, **options: object) -> Json:
        response = self._request(method, path, **options)
        try:
            answer: Json = json.loads(response.data)
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(None, f"the API server's answer broke off: {error}") from error
        except ValueError as error:
            raise ApiError(None, f"the answer is not JSON, so it may be a proxy's: {response.data[:80]!r}") from error
        return answer

    def _request(self, method: str, path: str, **options: object) -> Any:
        options.setdefault("_request_timeout", _TIMEOUT_SECONDS if method == "get" else _WRITE_SECONDS)
        try:
            return self._client.request(method, path, serialize=False, **options)
        except DynamicApiError as error:
            raise ApiError(error.status or None, _explanation(error)) from error
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(None, f"the API server did not answer: {error}") from error


def _explanation(error: DynamicApiError) -> str:
    try:
        return str(error.summary())
    except (ValueError, AttributeError):  # a proxy's page, which called itself JSON
        return f"{error.status} {error.reason}"
