"""What the chart renders from its values, and which values its schema refuses."""

import re

import pytest

from enginefleet.api.runtime import Runtime
from enginefleet.api.spec.pod import PodSettings
from enginefleet.controller.decide.placement.scheduling import why_not_schedulable
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Node
from tests.chart.helm import (
    CHART,
    IMAGES,
    NAMESPACE,
    RefusedError,
    agent_pod,
    container,
    find,
    operator_pod,
    render,
    run,
    template,
)

NEXT = {"tritonImage": "images.test/triton:2", "tensorrtVersion": "11.1.0.106", "builderImage": "images.test/builder:2"}
ODD = 'it\'s "$(POD_IP)" $$ $HOME {{ .Release.Name }} \\n # no: [a, é] <&>\n---\n\tkind: x'


def as_received(text):
    """What the kubelet makes of a variable or an argument, if every $(NAME) is defined."""
    return re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "expanded", text)


def variable(pod, name):
    return as_received(next(entry["value"] for entry in container(pod)["env"] if entry["name"] == name))


def settings_of(manifests):
    return Settings.model_validate_json(variable(operator_pod(manifests), "ENGINEFLEET_SETTINGS"), extra="forbid")


def runtime_of(manifests, name):
    return Runtime.model_validate_json(variable(agent_pod(manifests, name), "ENGINEFLEET_RUNTIME"), extra="forbid")


def test_lint():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, *IMAGES, "--set=monitoring.enabled=true")


def test_renders_the_same_twice():
    flags = (*IMAGES, "--set=monitoring.enabled=true,monitoring.dashboard.enabled=true")
    assert template.__wrapped__(*flags) == template.__wrapped__(*flags)


def test_no_template_asks_the_cluster_or_the_clock():
    # `helm template` gives `lookup` nothing, so rendering twice would not show it.
    actions = [action for path in (CHART / "templates").iterdir() for action in re.findall("{{.*?}}", path.read_text())]
    assert actions
    assert not [action for action in actions if re.search(r"\b(lookup|now|rand[A-Z]\w+|uuidv4)\b", action)]


def test_operator_and_agents_read_the_same_runtimes():
    plugins = [{"path": "/opt/libmine.so", "sha256": "a" * 64}]
    manifests = render(values={"runtimes": {"next": NEXT, "10": NEXT | {"plugins": plugins}}})
    settings = settings_of(manifests)
    assert settings.namespace == NAMESPACE
    assert settings.image == "images.test/operator:1"
    assert settings.runtimes == {name: runtime_of(manifests, name) for name in ("default", "next", "10")}
    assert settings.runtimes["next"].plugins == []
    assert settings.runtimes["10"].to_json()["plugins"] == plugins


def test_the_routers_image():
    assert settings_of(render("--set=router.image=images.test/haproxy:3")).router.image == "images.test/haproxy:3"
    # `helm upgrade --reuse-values` keeps an earlier chart's values, which lack the key.
    assert settings_of(render("--set=router=null")).router == settings_of(render()).router


def test_what_the_platform_asks_of_pods_reaches_the_operator():
    values = {"assignedUserIds": True, "mps": {"enabled": True}, "serving": {"emptyDirs": False}}
    manifests = render(values=values | {"source": {"podLabels": {"mesh": "no"}}})
    settings, agent = settings_of(manifests), agent_pod(manifests)
    assert settings.assigned_user_ids is True
    assert settings.mps is True
    assert settings.serving.empty_dirs is False
    assert settings.source.pod_labels == {"mesh": "no"}
    on_host = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in agent["spec"]["volumes"]}
    mounted = {mount["mountPath"]: on_host[mount["name"]] for mount in container(agent)["volumeMounts"]}
    assert mounted["/mps"] == "/run/nvidia/mps"
    assert mounted["/dev/shm"] == "/run/nvidia/mps/shm"
    assert variable(agent, "CUDA_MPS_PIPE_DIRECTORY") == "/mps/nvidia.com/gpu/pipe"


def test_prices_reach_the_operator_from_a_file_and_from_set():
    in_file = {"gpuPrices": {"t4-sm75": 0.35, "a10-sm86": 1, "gh200-sm90-aarch64": 0}}
    manifests = render("--set=gpuPrices.l4-sm89=0.8,gpuPrices.h100-sm90=7,gpuPrices.a10-sm86=null", values=in_file)
    assert settings_of(manifests).gpu_prices == {
        "t4-sm75": 0.35,
        "gh200-sm90-aarch64": 0,
        "l4-sm89": 0.8,
        "h100-sm90": 7,
    }


def test_values_kept_from_the_first_chart_mean_the_defaults():
    kept = render(
        "--set=assignedUserIds=null,mps=null,gpuPrices=null,serving.emptyDirs=null,agent.cache.selinuxContext=null"
    )
    assert settings_of(kept) == settings_of(render())
    assert agent_pod(kept) == agent_pod(render())


@pytest.mark.parametrize(
    ("client", "runs"), [(None, True), ("true", True), ("paused-for-driver-upgrade", False), ("false", False)]
)
def test_agents_leave_a_node_while_the_gpu_operator_pauses_its_clients(client, runs):
    pools = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [name]}]} for name in "ab"]
    own = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": pools}}}

    def runs_in(pool, values):
        labels = {"nvidia.com/gpu.present": "true", "pool": pool, "nvidia.com/gpu.deploy.client": client}
        pod = PodSettings.model_validate(agent_pod(render(values=values))["spec"])
        return not why_not_schedulable(pod, Node("n", "", {key: value for key, value in labels.items() if value}))

    assert runs_in("c", {}) == runs
    assert [runs_in(pool, {"agent": {"affinity": own}}) for pool in "abc"] == [runs, runs, False]


def test_a_runtimes_node_selector_narrows_only_its_own_agent():
    manifests = render(values={"runtimes": {"next": NEXT | {"nodeSelector": {"pool": "large"}}}})
    assert agent_pod(manifests, "next")["spec"]["nodeSelector"] == {"nvidia.com/gpu.present": "true", "pool": "large"}
    assert agent_pod(manifests, "default")["spec"]["nodeSelector"] == {"nvidia.com/gpu.present": "true"}


def test_null_removes_the_default_runtime():
    manifests = render(values={"runtimes": {"default": None, "next": NEXT}}, images=IMAGES[:1])
    assert [m["metadata"]["name"] for m in manifests if m["kind"] == "DaemonSet"] == ["enginefleet-agent-next"]
    assert list(settings_of(manifests).runtimes) == ["next"]


def test_odd_text_stays_text():
    plugins = [{"path": f"/opt/{ODD}", "sha256": "a" * 64}]
    manifests = render(
        values={
            "source": {"caBundle": ODD, "env": [{"name": "NO_PROXY", "value": ODD}]},
            "runtimes": {"default": {"plugins": plugins}},
            "agent": {"cache": {"hostPath": "/mnt/a: $(POD_IP)"}, "gpuAccess": {"podAnnotations": {"note": ODD}}},
            "engineStore": {"uri": "s3://bucket/$(NODE_NAME) #1"},
        }
    )
    settings, agent = settings_of(manifests), agent_pod(manifests)
    assert settings.source.ca_bundle == settings.source.env[0].value == agent["metadata"]["annotations"]["note"] == ODD
    assert runtime_of(manifests, "default").plugins[0].path == f"/opt/{ODD}"
    assert settings.cache_path == "/mnt/a: $(POD_IP)"
    arguments = {as_received(argument) for argument in container(agent)["args"]}
    assert {"--cache=/mnt/a: $(POD_IP)", "--engine-store=s3://bucket/$(NODE_NAME) #1"} <= arguments


def test_large_numbers_stay_integers():
    manifests = render(values={"agent": {"cache": {"quotaMiB": 4_000_000}}})
    assert "--cache-quota-mib=4000000" in container(agent_pod(manifests))["args"]


def test_the_agent_reaches_only_gpu_nodes():
    manifests = render()
    bound = [m["roleRef"] for m in manifests if any(s["name"] == "enginefleet-agent" for s in m.get("subjects", []))]
    rules = [rule for role in bound for rule in find(manifests, role["kind"], role["name"])["rules"]]
    assert {resource for rule in rules for resource in rule["resources"]} == {"gpunodes", "gpunodes/status"}


def test_no_role_has_wildcards_or_secrets():
    roles = [m for m in render("--set=serving.dra.enabled=true") if m["kind"] in ("Role", "ClusterRole")]
    granted = {word for role in roles for rule in role["rules"] for words in rule.values() for word in words}
    assert {"gpunodes", "resourceclaimtemplates"} <= granted
    assert not [word for word in granted if "*" in word or word == "secrets"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("operater.image=x", "operater"),
        ("agent.cache.path=/x", "path"),
        ("runtimes.default.image=x", "image"),
        ("monitoring.alerts.EngineFailed.for=1m", "EngineFailed"),
        ("monitoring.alerts.AgentSilent.for=soon", "AgentSilent"),
        ("monitoring.enabled=yes", "enabled"),
        ("agent.checkIntervalSeconds=0", "checkIntervalSeconds"),
        ("agent.checkIntervalSeconds=601", "checkIntervalSeconds"),
        ("agent.cache.hostPath=cache", "hostPath"),
        ("agent.cache.hostPath=/", "hostPath"),
        ("agent.nodeSelector.gpu=true", "nodeSelector"),
        ("router.clusterDomain=a b", "clusterDomain"),
        ("gpuPrices.l4-sm89=-1", "l4-sm89"),
        ("gpuPrices.l4-sm89=-0.8", "l4-sm89"),
        ("gpuPrices.l4-sm89=$0.8", "l4-sm89"),
        ("gpuPrices.L4=1", "L4"),
        ("engineStore.uri=gs://bucket", "uri"),
        ("source.policy.schemes={ftp}", "schemes"),
        ("runtimes.default.tensorrtVersion=10.16", "tensorrtVersion"),
        ("runtimes.default.tritonImage=", "tritonImage"),
        ("runtimes.default.plugins[0].path=/a.so", "sha256"),
        ("runtimes.next.builderImage=x", "tritonImage"),
    ],
)
def test_schema_refuses(setting, named):
    with pytest.raises(RefusedError, match=f"(?s)schema.*{named}"):
        render(f"--set={setting}")


@pytest.mark.parametrize("name", ["Next", "a.b", "a_b", "a-", "a" * 31])
def test_schema_refuses_runtime_name(name):
    with pytest.raises(RefusedError, match=f"(?s)schema.*{re.escape(name)}"):
        render(values={"runtimes": {name: NEXT}})


def test_schema_accepts_its_bounds():
    manifests = render(values={"runtimes": {"a" * 30: NEXT}, "agent": {"checkIntervalSeconds": 600}})
    assert "--check-interval=600" in container(agent_pod(manifests, "a" * 30))["args"]


def test_one_runtime_must_remain():
    with pytest.raises(RefusedError, match=r"(?s)schema.*runtimes"):
        render(values={"runtimes": {"default": None}}, images=IMAGES[:1])


@pytest.mark.parametrize(("given", "missing"), [(IMAGES[1], "operator.image"), (IMAGES[0], "default.builderImage")])
def test_a_missing_image_says_how_to_make_it(given, missing):
    with pytest.raises(RefusedError, match=f"{missing} is required: build and push"):
        render(images=(given,))
