"""One model whose agents and pods the test moves by hand. Each step plans, applies, and checks the invariants."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from enginefleet.api import names
from enginefleet.api.gpunode import PROTOCOL_VERSION, AgentReport, EngineReport, EngineState, Gpu
from enginefleet.api.interface import Interface
from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Metadata, OwnerReference
from enginefleet.api.source.fetch import PinnedSource
from enginefleet.api.spec.accelerators import gpu_class_name
from enginefleet.controller.cache.index import Index
from enginefleet.controller.cache.plan_record import PlanRecord
from enginefleet.controller.decide.model import plan_model
from enginefleet.controller.decide.nodes import plan_node
from enginefleet.controller.lookups import LimitsOf, QuotasOf
from enginefleet.controller.manifests.serving import deployment_name
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import ModelKey
from enginefleet.controller.views import GpuNodeView, Node, Pod
from enginefleet.controller.views.demands import Demands
from enginefleet.diagnosis import Reason
from enginefleet.kube import kinds
from tests.unit.controller.invariants import check_invariants

RUNTIME = Runtime(triton_image="triton.test/server:25.08", tensorrt_version="10.13.2.6")
SETTINGS = Settings(
    namespace="system", image="operator:1", runtimes={"default": RUNTIME}, placeholder_priority_class="low"
)
OLD_RUNTIME = Runtime(triton_image="triton.test/server:24.09", tensorrt_version="10.4.0.26")
TWO_RUNTIMES = SETTINGS.replace(runtimes={"default": RUNTIME, "old": OLD_RUNTIME})
DIGEST = "d" * 64
NO_GPU = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu."

PERMANENT = Problem.of(Reason.ACCURACY_LOSS, "the error is 0.5", Stage.VERIFY)
TRANSIENT = Problem.of(Reason.GPU_OUT_OF_MEMORY, "out of memory", Stage.BUILD)


def gpu(product, sm, **fields):
    return Gpu(uuid="", product=product, sm=sm, gpu_class=gpu_class_name(product, sm, "x86_64"), **fields)


A100, L4 = gpu("NVIDIA A100", 80), gpu("NVIDIA L4", 89)
V100 = gpu("Tesla V100", 70)
TOO_OLD = gpu("Tesla M60", 52, problem=Problem.of(Reason.UNSUPPORTED_SM, "too old"))


def patched(values, patch):
    return {key: value for key, value in {**values, **patch}.items() if value is not None}


class World:
    def __init__(self, nodes=(), *, dra=False, pinned=True, **spec):
        """`nodes` maps names to lists of GPUs. `spec` is as a user writes it."""
        self.now = datetime(2026, 1, 1, tzinfo=UTC)
        serving = SETTINGS.serving.replace(dra=SETTINGS.serving.dra.replace(enabled=dra))
        self.settings = SETTINGS.replace(serving=serving)
        self.nodes, self.gpu_nodes, self.pods, self.refusals, self.agents_down = {}, {}, [], [], set()
        spec = ModelSpec.model_validate(
            {"storageUri": "https://models.test/m.onnx", "placement": {"everywhere": True}} | spec
        )
        self.model = InferenceModel(metadata=Metadata(name="m", namespace="team", uid="uid-1"), spec=spec)
        if pinned:
            source = PinnedSource(request=self.model.source_request, digest=DIGEST)
            self.model = self.model.replace(status=ModelStatus(source=source))
        for name, gpus in dict(nodes).items():
            self.add_node(name, gpus)
        self.step()

    @property
    def status(self):
        return self.model.status

    @property
    def verdict(self):
        """The state, the one condition that is true, and its reason."""
        (true,) = (condition for condition in self.status.conditions if condition.status == "True")
        return self.status.state, true.type, true.reason

    def snapshot(self):
        self.index = index = Index(self.settings)
        labels = {names.ROLE_LABEL: "agent", names.RUNTIME_LABEL: "default"}
        agents = [
            Pod(
                Metadata(name=node, namespace="system", labels=labels),
                node,
                ready_at=None if node in self.agents_down else self.now,
            )
            for node in self.nodes
        ]
        for kind, views in ((kinds.NODE, self.nodes), (kinds.GPU_NODE, self.gpu_nodes)):
            for name, view in views.items():
                index.put((kind, "", name), None, view)
        for pod in self.pods + agents:
            index.put((kinds.POD, pod.metadata.namespace, pod.name), None, pod)
        snapshot = index.model_snapshot(self.model, self.now)
        no_policies = {question(self.model.namespace): [] for question in (LimitsOf, QuotasOf)}
        return replace(snapshot, refusals=self.refusals, lookup_results=no_policies)

    def step(self, seconds=0):
        self.now += timedelta(seconds=seconds)
        if self._plan_and_apply():
            self._plan_and_apply()
        check_invariants(self)

    def _plan_and_apply(self):
        """Returns whether a label changed, which a model waits for."""
        self.plan = plan_model(self.snapshot())
        self.model = self.model.replace(status=self.plan.status)
        self.index.record(ModelKey(self.model.namespace, self.model.short_name), PlanRecord.of(self.plan))
        self.node_plans = {name: plan_node(self.index.node_snapshot(name)) for name in self.nodes}
        for name, plan in self.node_plans.items():
            node = self.nodes[name]
            labels, guards = patched(node.labels, plan.labels), patched(node.guards, plan.annotations)
            self.nodes[name] = replace(node, labels=labels, guards=guards)
            if plan.spec:
                view = replace(self.gpu_nodes[name], spec=plan.spec, summary=plan.summary, owner_uid=node.uid)
                self.gpu_nodes[name] = view
        return any(names.READY_LABEL_PREFIX in label for plan in self.node_plans.values() for label in plan.labels)

    def add_node(self, name, gpus):
        gpus = [found.replace(uuid=f"GPU-{name}-{index}") for index, found in enumerate(gpus)]
        self.nodes[name] = Node(name, f"uid-{name}", allocatable={names.DEFAULT_GPU_RESOURCE: 1000 * len(gpus)})
        agent = AgentReport(
            runtime=RUNTIME, url=f"https://{name}", certificate=name, gpus=gpus, protocol_version=PROTOCOL_VERSION
        )
        self.gpu_nodes[name] = GpuNodeView(name, f"gpu-uid-{name}", agents={"default": agent})

    def agent(self, node):
        return self.gpu_nodes[node].agents["default"]

    def change_agent(self, node, **fields):
        self.gpu_nodes[node] = replace(self.gpu_nodes[node], agents={"default": self.agent(node).replace(**fields)})

    def edit(self, **spec):
        self.model = self.model.replace(spec=ModelSpec.model_validate(self.model.spec.to_json() | spec))
        self.step()

    def annotate(self, key, value):
        self.model = self.model.replace(metadata=self.model.metadata.replace(annotations={key: value}))
        self.step()

    def report(self, node, state="Ready", on=None, **fields):
        """What the node's agent says of the target, on one GPU's class or on all."""
        revision, agent = self.plan.placements[0].release.revision, self.agent(node)
        fields |= {"digest": "e" * 64} if state == "Ready" else {}
        engines = {(engine.revision, engine.gpu_class): engine for engine in agent.engines}
        for name in {found.gpu_class for found in ([on] if on else agent.gpus) if not found.problem}:
            engines[revision.name, name] = EngineReport(
                revision=revision.name, gpu_class=name, state=EngineState(state), since=self.now, **fields
            )
        held = {revision.name: Interface(inputs=[], outputs=[])} if state == "Ready" else {}
        sources = agent.sources if state in ("Waiting", "Fetching") else [revision.source_key("team")]
        self.change_agent(node, engines=list(engines.values()), interfaces=agent.interfaces | held, sources=sources)
        self.step()

    def fail(self, node, problem, on=None, attempts=1):
        self.report(node, "Failed", on, problem=problem, attempts=attempts)

    def verify_everywhere(self):
        for node in self.nodes:
            self.report(node)

    def add_pod(self, node="", *, ready=True, **fields):
        """A Triton pod of the deployed release. It is ready, unless told otherwise or left without a node."""
        deployment = self.deployment()
        owner = OwnerReference(kind="ReplicaSet", name=f"{deployment['metadata']['name']}-5d9c7b", uid="")
        name, template = f"{owner.name}-{len(self.pods)}", deployment["spec"]["template"]
        labels, namespace = template["metadata"]["labels"], self.model.namespace
        metadata = Metadata(name=name, namespace=namespace, uid=name, labels=labels, owner_references=[owner])
        times = {"scheduled_at": self.now, "ready_at": self.now if ready and node else None}
        self.pods.append(Pod(metadata, node, demands=Demands.parse(template["spec"], namespace), **times | fields))
        self.step()

    def deployment(self):
        """Returns the Deployment of the deployed release."""
        deployed = self.status.history.deployed
        return deployed and self.object("Deployment", deployment_name(self.model, deployed))

    def placeholders(self):
        return self.object("Deployment", "enginefleet-placeholder")

    def serve_from(self, *nodes):
        """Finish a rollout: the old pods go, and one new pod is ready on each of these nodes."""
        self.pods = []
        for node in nodes:
            self.add_pod(node)

    def object(self, kind, name=""):
        found = (d.body for d in self.plan.objects if d.kind.name == kind and d.key[2].startswith(name))
        return next(found, None)

    def assignment(self, node):
        return next(iter(self.gpu_nodes[node].spec.revisions), None)

    def orders(self):
        """Returns the orders for the target revision, by node and class."""
        jobs = ((node, job) for node, required in self.plan.requirements.items() for job in required.assignments)
        target = self.status.target_revision
        return {(node, o.gpu_class): o for node, job in jobs if job.revision.name == target for o in job.engines}

    def compilers(self):
        return sorted(node for (node, _), order in self.orders().items() if order.compile)

    def feeders(self):
        """The node that each copying node tries first."""
        return {node: order.peers[0].certificate for (node, _), order in self.orders().items() if order.peers}

    def labelled(self, revision=None):
        label = names.READY_LABEL_PREFIX + (revision or self.status.target_revision)
        return sorted(name for name, node in self.nodes.items() if label in node.labels)


def serving(nodes, pods_on, **spec):
    world = World(nodes, replicas=len(pods_on), **spec)
    world.verify_everywhere()
    world.serve_from(*pods_on)
    world.step(60)
    return world


def alike(count):
    return {f"n{index:03}": [A100] for index in range(count)}
