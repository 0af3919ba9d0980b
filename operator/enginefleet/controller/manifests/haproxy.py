"""The configuration of HAProxy 3.0 or later.

What it cannot do itself is in Lua: holding and counting in `router.lua`, and finding a sequence's pod in
`sequences.lua`.
"""

import re
from collections.abc import Iterator, Sequence
from importlib.resources import files

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import fingerprint
from enginefleet.api.router import Router
from enginefleet.controller.manifests.routing import Group, Routing, Sequences
from enginefleet.controller.manifests.serving import OPENAI_HEALTH, PORTS
from enginefleet.controller.views.router import ADMIN_PORT

DIRECTORY = "/etc/router"
CONFIG_FILE, SCRIPT_FILE = "haproxy.cfg", "router.lua"
ADDRESS_VARIABLE = "POD_IP"

_SCRIPT = files(__package__).joinpath(SCRIPT_FILE).read_text()
_SEQUENCES_SCRIPT = files(__package__).joinpath("sequences.lua").read_text()
_MODEL_PATH = "/v2/models/[^/]+(/versions/[^/]+)?"
_RPC = "/inference.GRPCInferenceService/"
_NO_POD = "no pod of the model is ready"
_NO_STATE = "the pod that keeps the state of this sequence is not ready"
# Triton calls these mistakes of a client internal errors.
_MISTAKES = (
    "failed to parse the request JSON buffer",
    "Unable to parse",
    "request specifies invalid shape",
    "exceeds maximum input length",
)
_IS_MISTAKE = "-m sub " + " ".join(f"'{words}'" for words in _MISTAKES)


def service_name(model: InferenceModel, group: Group) -> str:
    return f"{model.short_name}-pods-{fingerprint([model.name, group.release, group.gpu_class], 10)}"


def sequence_service_name(model: InferenceModel) -> str:
    return f"{model.short_name}-pods-{fingerprint([model.name, 'sequences'], 10)}"


def config(model: InferenceModel, routing: Routing, cluster_domain: str) -> str:
    sections = [
        _general(routing),
        _http_frontend(model, routing),
        _grpc_frontend(model, routing),
        *_backends(model, routing, f"{model.namespace}.svc.{cluster_domain}"),
        _own_services(),
    ]
    return "\n".join(sections)


def script(model: InferenceModel, router: Router, routing: Routing) -> str:
    groups = "".join(
        f"  {{ release = {_lua(group.release)}, class = {_lua(group.gpu_class)}, weight = {group.weight},"
        f" breadth = {group.breadth}, pool = {_lua(_pool(group))} }},\n"
        for group in routing.groups
    )
    return (
        f"local MODEL, ROUTING, MAY_SLEEP = {_lua(model.name)}, {_lua(routing.id)}, {str(routing.may_sleep).lower()}\n"
        f"local HOLD_SECONDS, DRAIN_SECONDS = {router.wake_timeout_seconds}, {model.spec.rollout.drain_seconds}\n"
        f"local GROUPS = {{\n{groups}}}\n{_SCRIPT}"
        f"{_sequences_script(routing.sequences) if routing.sequences else ''}"
    )


def _sequences_script(sequences: Sequences) -> str:
    stateless = ", ".join(f"[{_lua(name)}] = true" for name in sequences.stateless)
    return f"\nlocal IDLE_SECONDS, STATELESS = {sequences.idle_seconds}, {{ {stateless} }}\n{_SEQUENCES_SCRIPT}"


def _general(routing: Routing) -> str:
    # Only an answer that the name is gone empties a group. While DNS is down, the health checks are in charge.
    holds = "".join(f"  hold {failure} 24h\n" for failure in ("other", "refused", "timeout"))
    resolvers = "".join(
        f"\nresolvers {name}\n  parse-resolv-conf\n  accepted_payload_size 8192\n  timeout resolve {period}\n"
        f"  timeout retry {period}\n  hold valid {period}\n  hold nx 1ms\n{holds}"
        for name, period in {"narrow": "1s", "broad": "250ms" if routing.may_sleep else "1s"}.items()
    )
    return f"""global
  nbthread 1
  maxconn 8200
  no strict-limits
  tune.h2.max-concurrent-streams 1000
  tune.lua.session-timeout 0
  tune.lua.service-timeout 0
  tune.lua.burst-timeout 0
.if version_atleast(3.1)
  tune.lua.bool-sample-conversion normal
.endif
  lua-load {DIRECTORY}/{SCRIPT_FILE}

defaults
  mode http
  maxconn 4000
  option abortonclose
  option tcpka
  timeout connect 1s
  timeout client 1h
  timeout client-fin 5s
  timeout server 1h
{resolvers}"""


def _bind(port: int, options: str = "") -> str:
    """The pod's own address may be of either family. Loopback is for `kubectl port-forward` and sidecars."""
    return f'  bind "${{{ADDRESS_VARIABLE}}}:{port}"{options}\n  bind 127.0.0.1:{port}{options}'


def _http_frontend(model: InferenceModel, routing: Routing) -> str:
    own = f"/v2/models/{model.name}"
    health = f"{{ path /v2/health/live /v2/health/ready {own}/ready {own}/versions/1/ready }}"
    if model.spec.is_repository:
        health += f" || no_pod {{ path_reg '^{_MODEL_PATH}/ready$' }}"
    elif model.spec.speaks_openai:
        health = f"{{ path {OPENAI_HEALTH} }}"
    asleep = f"  http-request return status 200 if no_pod {health}\n" if routing.may_sleep else ""
    return f"""frontend http
{_bind(PORTS["http"])}
  acl use path_reg '^{_MODEL_PATH}/(infer|generate|generate_stream)$' '^/v1/(chat/completions|completions|responses)$'
  acl metadata path_reg '^(/v2|{_MODEL_PATH}(/config)?|/v1/models)$'
{_admission("http", routing)}{asleep}\
  http-request return status 503 content-type application/json string '{{"error":"{_NO_POD}"}}' if no_pod
{_to_sequences("http") if routing.sequences else ""}\
{_choice("http", routing)}\
  http-response wait-for-body time 1s at-least 1000 if {{ status 500 }}
  http-response set-var(txn.mistake) int(1) if {{ status 500 }} {{ res.body {_IS_MISTAKE} }}
  http-after-response set-header connection close if {{ date,sub(proc.draining_until) lt 0 }} || {{ stopping }}
"""


def _grpc_frontend(model: InferenceModel, routing: Routing) -> str:
    own_name = "always_true" if model.spec.is_repository else f"req.body,bytes(5),hex -m beg {_name_field(model.name)}"
    while_asleep = f"""\
  acl health path {_RPC}ServerLive {_RPC}ServerReady /grpc.health.v1.Health/Check
  acl model_health path {_RPC}ModelReady
  acl own_name {own_name}
  http-request wait-for-body time 1s if no_pod model_health
  http-request set-var(txn.asleep) int(1) if no_pod health || no_pod model_health own_name
"""
    return f"""frontend grpc
{_bind(PORTS["grpc"], " proto h2")}
  acl use path {_RPC}ModelInfer {_RPC}ModelStreamInfer
  acl metadata path {_RPC}ServerMetadata {_RPC}ModelMetadata {_RPC}ModelConfig
  acl asleep var(txn.asleep) -m found
  http-request set-var(txn.stream) int(1) if {{ path {_RPC}ModelStreamInfer }}
{_admission("grpc", routing)}{while_asleep if routing.may_sleep else ""}\
  http-request return status 200 hdr grpc-status 14 hdr grpc-message '{_NO_POD}' if no_pod !asleep
{_to_sequences("grpc") if routing.sequences else ""}\
  use_backend grpc_asleep if asleep
{_choice("grpc", routing)}\
  http-response set-var(txn.mistake) int(1) if {{ res.fhdr(grpc-message),url_dec {_IS_MISTAKE} }}
  http-after-response set-header content-type application/grpc if {{ res.hdr(grpc-status) -m found }}
"""


def _admission(protocol: str, routing: Routing) -> str:
    canary = ",add(txn.canary_pods)" if routing.canary_percent else ""
    count = f"  http-request set-var(txn.canary_pods) nbsrv({protocol}_canary)\n" if routing.canary_percent else ""
    return f"""\
  acl no_pod nbsrv({protocol}_main){canary} eq 0
{count}\
  http-request track-sc0 int(0) table in_use if use
  http-request lua.hold {protocol} if no_pod use || no_pod metadata
{count}\
  http-request set-var(txn.began) date(0,us) if use
  http-after-response set-var(txn.recorded) lua.record if {{ var(txn.began) -m found }}
"""


def _to_sequences(protocol: str) -> str:
    """The script names a backend for each request that may belong to a sequence."""
    first_message, refusal = "", f"""status 503 content-type application/json string '{{"error":"{_NO_STATE}"}}'"""
    if protocol == "grpc":
        first_message = "  http-request wait-for-body time 1h at-least 5 if use\n"
        refusal = f"status 200 hdr grpc-status 14 hdr grpc-message '{_NO_STATE}'"
    return f"""{first_message}\
  http-request lua.find_sequence {protocol} if use
  http-request return {refusal} if {{ var(txn.no_sequence_pod) -m found }}
  use_backend %[var(txn.backend)] if {{ var(txn.backend) -m found }}
"""


def _choice(protocol: str, routing: Routing) -> str:
    main, canary = f"{protocol}_main", f"{protocol}_canary"
    share = f"""\
  use_backend {canary} if {{ nbsrv({main}) eq 0 }}
  use_backend {canary} if {{ nbsrv({canary}) gt 0 }} {{ rand(100) lt {routing.canary_percent} }}
"""
    return f"{share if routing.canary_percent else ''}  default_backend {main}\n"


def _backends(model: InferenceModel, routing: Routing, domain: str) -> Iterator[str]:
    numbered = list(enumerate(routing.groups, start=1))
    for pool in sorted({_pool(group) for group in routing.groups}):
        members = [(number, group) for number, group in numbered if _pool(group) == pool]
        for protocol in ("http", "grpc"):
            pods = _balanced(protocol, model, members, routing.slots, domain)
            yield _backend(f"{protocol}_{pool}", protocol, model, pods)
    catch_all = f"{service_name(model, routing.groups[-1])}.{domain}"
    if routing.sequences:
        yield from _sequence_backends(model, routing.slots, f"{sequence_service_name(model)}.{domain}", catch_all)
    yield f"""listen triton_metrics
{_bind(PORTS["metrics"])}
  maxconn 100
  server any {catch_all}:{PORTS["metrics"]} resolvers broad resolve-prefer ipv4 init-addr none
"""


def _balanced(
    protocol: str, model: InferenceModel, members: Sequence[tuple[int, Group]], slots: int, domain: str
) -> str:
    """A broad group's pods start with no weight. The script gives it to those that no narrower group has."""
    servers = "".join(
        _servers(f"{number}_ {slots} {service_name(model, group)}.{domain}", protocol, model)
        + f" resolvers {'broad' if group.breadth else 'narrow'} weight {0 if group.breadth else group.weight}\n"
        for number, group in members
    )
    # A request that a pod took and never answered is not sent again: it may be what killed the pod.
    return f"  balance leastconn\n  retry-on conn-failure 503\n  option redispatch 1\n{servers}"


def _sequence_backends(model: InferenceModel, slots: int, sequence_pod: str, catch_all: str) -> Iterator[str]:
    """Only the script chooses among their pods, so none has a weight, and no retry goes to another."""
    for name, protocol, pods in (
        ("http_sequences", "http", f"2 {sequence_pod}"),  # with room to notice a second one
        ("grpc_sequences", "grpc", f"2 {sequence_pod}"),
        ("grpc_streams", "grpc", f"{slots} {catch_all}"),
    ):
        servers = f"{_servers(f'{name}_ {pods}', protocol, model)} resolvers broad weight 0\n"
        yield _backend(name, protocol, model, f"  use-server %[var(txn.pod)] if TRUE\n{servers}")


def _servers(template: str, protocol: str, model: InferenceModel) -> str:
    # Triton ends a gRPC connection after a quarter of the drain, and a call that meets that moment can be lost. So a
    # connection takes calls only in the first fifth of its life.
    grpc = f" proto h2 pool-conn-name date(0,ms),div({model.spec.rollout.drain_seconds * 50})"
    return f"  server-template {template}:{PORTS[protocol]}{grpc if protocol == 'grpc' else ''}"


def _backend(name: str, protocol: str, model: InferenceModel, pods: str) -> str:
    # While the protocol changes, pods of the other one still serve, and answer that they do not know the path.
    connections, path, statuses = "http-reuse always", "/v2/health/ready", "200,404"
    if model.spec.speaks_openai:  # its server closes an idle connection after 5 s, perhaps under a request
        connections, path, statuses = "option http-server-close", OPENAI_HEALTH, "200,400,404"
    return f"""backend {name}
  {"http-reuse safe" if protocol == "grpc" else connections}
  retries 3
  option httpchk
  http-check connect port {PORTS["http"]} proto h1
  http-check send meth GET uri {path}
  http-check expect status {statuses}
  timeout check 5s
  default-server init-addr none resolve-prefer ipv4 check inter 1s fall 2 rise 1
{pods}"""


def _own_services() -> str:
    socket = f'"abns@asleep-${{{ADDRESS_VARIABLE}}}"'
    return f"""backend in_use
  stick-table type integer size 1 store conn_cur

frontend admin
{_bind(ADMIN_PORT)}
  maxconn 100
  timeout client 1h
  timeout http-request 5s
  option httpclose
  http-request use-service lua.admin

# HAProxy cannot make the trailers of a gRPC answer, but passes on those of an HTTP/1.1 server.
backend grpc_asleep
  http-reuse never
  server script {socket}

frontend grpc_asleep_script
  mode tcp
  bind {socket}
  tcp-request content use-service lua.grpc_yes
"""


def _name_field(name: str) -> str:
    """How a protobuf message begins whose first field is this name, in hexadecimal."""
    length = [len(name)] if len(name) < 128 else [len(name) & 127 | 128, len(name) >> 7]
    return (bytes([0x0A, *length]) + name.encode()).hex().upper()


def _pool(group: Group) -> str:
    return "canary" if group.is_canary else "main"


def _lua(text: str) -> str:
    escaped = re.sub(rb"[^-a-z0-9]", lambda found: b"\\%03d" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'
