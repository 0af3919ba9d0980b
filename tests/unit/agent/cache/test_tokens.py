"""What each token opens on an agent and on a source pod, and how a copy gets through a rotation."""

import threading
from contextlib import ExitStack

import pytest
import urllib3

from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.cache.tokens import AssignedTokens
from enginefleet.agent.jobs import copying
from enginefleet.api.gpunode import EngineOrder, GpuNodeSpec, Offer
from enginefleet.api.tokens import token_hash
from enginefleet.transfer.certificate import create_certificate
from enginefleet.transfer.offer import source_resolver
from enginefleet.transfer.server import TOKEN_HEADER, TransferServer, base_url
from enginefleet.transfer.tree import file_digests, tree_digest
from tests.unit.agent.builders import assignment
from tests.unit.agent.test_reconciler import node  # noqa: F401

PATHS = ("/sources/key", "/engines/key", "/logs/m-1/l4-sm89")


@pytest.fixture
def serve(tmp_path):
    """Returns the offer of a new server."""
    certificate = create_certificate(tmp_path / "identity.pem")
    with ExitStack() as stack:

        def start(lookup):
            server = stack.enter_context(TransferServer("127.0.0.1", 0, tmp_path / "identity.pem", lookup))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return Offer(url=base_url("127.0.0.1", server.server_port), certificate=certificate, token="", digest="")

        yield start


def get(server, path, token):
    with urllib3.PoolManager(cert_reqs="CERT_NONE", assert_fingerprint=server.certificate, retries=False) as pool:
        return pool.request("GET", server.url + path, headers={TOKEN_HEADER: token})


def with_tokens(name, transfer, log):
    return assignment(name, token=transfer, log_token_hash=token_hash(log))


@pytest.fixture
def jobs():
    return [with_tokens("m", "files", "logs"), with_tokens("other", "other files", "other logs")]


@pytest.fixture
def agent(tmp_path, serve, jobs):
    cache = RuntimeCache(tmp_path, 1 << 20, AssignedTokens(lambda: GpuNodeSpec(revisions=jobs)))
    for artifacts in (cache.sources, cache.engines):
        with cache.scratch.directory() as files:
            (files / "file").write_text("weights")
            artifacts.add("key", Artifact(files, file_digests(files)), "m")
    (log := cache.log("m", "m-1", "l4-sm89")).parent.mkdir(parents=True)
    log.write_text("built")
    return serve(cache.shared_with)


def opened(agent, token):
    return [path.split("/")[1] for path in PATHS if get(agent, path, token).status == 200]


def test_the_transfer_token_opens_its_models_files_and_the_log_token_its_logs(agent):
    assert opened(agent, "files") == ["sources", "engines"]
    assert opened(agent, "logs") == ["logs"]
    for token in ("other files", "other logs", "", "m", token_hash("files"), token_hash("logs"), "é"):
        assert opened(agent, token) == []
    assert {get(agent, path, "files").status for path in ("/", "/engines/..", "/engines/absent")} == {404}


def test_a_wrong_token_does_not_learn_what_exists(agent):
    there, absent = (get(agent, path, "wrong") for path in ("/sources/key", "/sources/absent"))
    assert there.status == 404
    assert there.data == absent.data
    assert [*there.headers] == [*absent.headers]


def test_after_a_rotation_the_old_tokens_open_nothing(agent, jobs):
    jobs[0] = with_tokens("m", "new files", "new logs")
    assert [len(opened(agent, token)) for token in ("files", "logs", "new files", "new logs")] == [0, 0, 2, 1]


def test_a_source_pod_knows_the_token_by_a_hash_that_can_change(tmp_path, serve):
    (tmp_path / "model").mkdir()
    pod = serve(source_resolver(tmp_path / "model", tmp_path / "hash"))
    for current, answers in (("old", [200, 404, 404, 404]), ("new", [404, 200, 404, 404])):
        (tmp_path / "hash").write_text(token_hash(current))
        assert [get(pod, "/source", token).status for token in ("old", "new", token_hash(current), "")] == answers


@pytest.fixture
def copy(node, tmp_path, serve, monkeypatch):  # noqa: F811
    """Assigns a model whose source and engine both come from a server that takes the token in the file `hash`."""
    monkeypatch.setattr(copying, "_RETRY_SECONDS", 0.01)
    (files := tmp_path / "files").mkdir()
    (files / "model.plan").write_text("plan")
    (files / "built.json").write_text('{"buildSeconds": 1}')
    asked, lookup = threading.Semaphore(0), source_resolver(files, tmp_path / "hash")
    server = serve(lambda path, token: asked.release() or lookup(path, token))

    def assign(token):
        offers = [server.replace(token=token, digest=tree_digest(files))]
        node.assign(assignment(engine=EngineOrder(gpu_class="l4-sm89", peers=offers), sources=offers, token=token))

    return assign, asked


@pytest.mark.parametrize(("client", "server"), [("old", "new"), ("new", "old")])
def test_a_copy_waits_for_a_rotation_to_reach_both_ends(node, copy, tmp_path, client, server):  # noqa: F811
    assign, asked = copy
    (tmp_path / "hash").write_text(token_hash(server))
    assign(client)
    node.until("Fetching")
    assert all(asked.acquire(timeout=10) for _ in range(3))
    assert node.report().engines[0].problem is None
    assign("new")
    (tmp_path / "hash").write_text(token_hash("new"))
    assert node.until("Ready").origin == "Peer"


def test_a_token_that_stays_wrong_is_a_failure(node, copy, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(copying, "_ROTATION_SECONDS", 0.05)
    (tmp_path / "hash").write_text(token_hash("another"))
    copy[0]("ours")
    problem = node.until("Failed").problem
    assert problem.reason == "SourceUnavailable"
    assert "does not know the token" in problem.message


def test_a_copy_does_not_wait_for_a_server_that_is_offered_no_more(node, copy, tmp_path):  # noqa: F811
    assign, asked = copy
    (tmp_path / "hash").write_text(token_hash("another"))
    assign("ours")
    node.until("Fetching")
    assert asked.acquire(timeout=10)
    node.assign(node.spec.revisions[0].replace(sources=[], engines=[EngineOrder(gpu_class="l4-sm89")]))
    assert node.until("Failed").problem.reason == "SourceUnavailable"
