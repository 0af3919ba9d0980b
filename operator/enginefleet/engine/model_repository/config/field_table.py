"""The table of what happens to each field of Triton's ModelConfig, in an engine and in a model served unchanged.

A path names a field, and `path[KEY]` one entry of a map. The keys are those that the backends of Triton 26.05 read.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Handling(Enum):
    """What happens to a field."""

    WORKS = auto()
    REWRITTEN = auto()
    """The engine's configuration gets its own value. The fields inside have their own rules."""
    OPTION = auto()
    """An option in the spec replaces it. `tensorrt_accelerator.py` translates it."""
    DROPPED = auto()
    """It is removed, with a warning."""
    WARNED = auto()
    """It stays, with a warning that it may not have the effect that it had."""
    PATH = auto()
    """It stays, with a warning if it is a path that a pod does not have."""
    NEEDS_ONNX_RUNTIME = auto()
    REFUSED = auto()


@dataclass(frozen=True)
class FieldRule:
    """How a field is handled, with the reason for the user."""

    handling: Handling
    why: str = ""


@dataclass(frozen=True)
class FieldRules:
    """The rule for a model that gets an engine, and the rule for one that is served unchanged."""

    engine: FieldRule
    unchanged: FieldRule


ACCELERATORS = "optimization.execution_accelerators"
GPU_ACCELERATOR = f"{ACCELERATORS}.gpu_execution_accelerator"

_WORKS, _REWRITTEN, _PATH = FieldRule(Handling.WORKS), FieldRule(Handling.REWRITTEN), FieldRule(Handling.PATH)
_OF_ONNX_RUNTIME = FieldRule(Handling.DROPPED, "an engine has no such setting of ONNX Runtime's")
_OF_PYTHON = FieldRule(Handling.DROPPED, "only Triton's Python backend reads this")
_OWN_CODE = FieldRule(Handling.DROPPED, "an engine is verified and served with the runtime's own libraries only")
_OWN_PROFILES = FieldRule(
    Handling.DROPPED, "the engine has profiles of its own, which `profiles` in spec.models can set"
)
_NEWER = "this release of enginefleet does not know it"


def _flag(what: str, flag: str) -> str:
    return f"this has no effect, since the pod's Triton runs without {what} ({flag})"


_NO_LIMITER, _NO_POLICY = _flag("a rate limiter", "--rate-limit"), _flag("host policies", "--host-policy")
_NO_DLA = "a pod is given no DLA core"


def _rules(engine: FieldRule, unchanged: FieldRule, *groups: str) -> dict[str, FieldRules]:
    """Returns these rules for each path. A group is `PARENT: NAME NAME ...`, and `PARENT[]` makes the names keys."""
    paths: list[str] = []
    for parent, _, names in (group.partition(":") for group in groups):
        form = parent.replace("[]", "[{}]") if parent.endswith("[]") else f"{parent}.{{}}".lstrip(".")
        paths += map(form.format, names.split())
    return dict.fromkeys(paths, FieldRules(engine, unchanged))


def _same_rule(rule: FieldRule, *groups: str) -> dict[str, FieldRules]:
    return _rules(rule, rule, *groups)


_QUEUE_POLICY = "timeout_action default_timeout_microseconds allow_timeout_override max_queue_size"
_GRAPH_SPEC = "optimization.cuda.graph_spec"

FIELD_RULES: dict[str, FieldRules] = {
    **_same_rule(
        _WORKS,
        ": name version_policy max_batch_size input output optimization dynamic_batching sequence_batching",
        ": ensemble_scheduling metric_tags parameters model_warmup model_transaction_policy response_cache",
        "version_policy: latest latest.num_versions all specific specific.versions",
        "input: name data_type format dims reshape reshape.shape",
        "output: name data_type dims reshape reshape.shape label_filename",
        "optimization: priority cuda gather_kernel_buffer_threshold eager_batching",
        "optimization: input_pinned_memory input_pinned_memory.enable output_pinned_memory output_pinned_memory.enable",
        "optimization.cuda: graphs busy_wait_events",
        "dynamic_batching: preferred_batch_size max_queue_delay_microseconds preserve_ordering priority_levels",
        "dynamic_batching: default_priority_level default_queue_policy priority_queue_policy",
        f"dynamic_batching.default_queue_policy: {_QUEUE_POLICY}",
        f"dynamic_batching.priority_queue_policy: {_QUEUE_POLICY}",
        "sequence_batching: direct oldest max_sequence_idle_microseconds control_input state iterative_sequence",
        "sequence_batching.direct: max_queue_delay_microseconds minimum_slot_utilization",
        "sequence_batching.oldest: max_candidate_sequences preferred_batch_size max_queue_delay_microseconds",
        "sequence_batching.oldest: preserve_ordering",
        "sequence_batching.control_input: name control",
        "sequence_batching.control_input.control: kind int32_false_true fp32_false_true bool_false_true data_type",
        "sequence_batching.state: input_name output_name data_type dims initial_state",
        "sequence_batching.state: use_same_buffer_for_input_output use_growable_memory",
        "sequence_batching.state.initial_state: name data_type dims zero_data data_file",
        "ensemble_scheduling: step max_inflight_requests",
        "ensemble_scheduling.step: model_name model_version input_map output_map model_namespace",
        "model_warmup: name batch_size count inputs",
        "model_warmup.inputs: data_type dims zero_data random_data input_data_file",
        "model_transaction_policy: decoupled",
        "parameters: string_value",
        "parameters[]: execution_context_allocation_strategy",
    ),
    # Clients and Python models read parameters of their own.
    **_rules(_WORKS, _PATH, "parameters[]: *"),
    # instance_groups.py decides the number of instances, and warns of changes.
    **_rules(
        _REWRITTEN,
        _WORKS,
        ": platform backend default_model_filename instance_group",
        "instance_group: name kind count gpus",
        "optimization: execution_accelerators",
        f"{ACCELERATORS}: gpu_execution_accelerator",
        f"{GPU_ACCELERATOR}: name parameters",
    ),
    **_rules(
        FieldRule(Handling.NEEDS_ONNX_RUNTIME, "no engine is built for ragged batches"),
        _WORKS,
        ": batch_input batch_output input.allow_ragged_batch",
        "batch_input: kind target_name data_type source_input",
        "batch_output: kind target_name source_input",
    ),
    **_rules(
        FieldRule(Handling.NEEDS_ONNX_RUNTIME, "Triton's TensorRT backend takes no optional input"),
        _WORKS,
        "input: optional",
    ),
    **_rules(
        FieldRule(Handling.NEEDS_ONNX_RUNTIME, "no engine is built for shape tensors"),
        _WORKS,
        ": input.is_shape_tensor output.is_shape_tensor",
    ),
    **_same_rule(
        FieldRule(Handling.REFUSED, "every tensor is served in the linear format, so clients must send and read that"),
        ": input.is_non_linear_format_io output.is_non_linear_format_io",
    ),
    **_same_rule(FieldRule(Handling.WARNED, _flag("a response cache", "--cache-config")), "response_cache: enable"),
    **_same_rule(
        FieldRule(Handling.WARNED, _flag("latency histograms", "--metrics-config")),
        ": model_metrics model_metrics.metric_control",
        "model_metrics.metric_control: metric_identifier metric_identifier.family",
        "model_metrics.metric_control: histogram_options histogram_options.buckets",
    ),
    **_rules(
        FieldRule(Handling.DROPPED, _NO_LIMITER),
        FieldRule(Handling.WARNED, _NO_LIMITER),
        "instance_group: rate_limiter rate_limiter.priority rate_limiter.resources",
        "instance_group.rate_limiter.resources: name global count",
    ),
    **_rules(
        FieldRule(Handling.DROPPED, _NO_POLICY), FieldRule(Handling.WARNED, _NO_POLICY), "instance_group: host_policy"
    ),
    **_rules(
        FieldRule(Handling.DROPPED, _NO_DLA),
        FieldRule(Handling.WARNED, _NO_DLA),
        "instance_group: secondary_devices secondary_devices.kind secondary_devices.device_id",
    ),
    **_rules(FieldRule(Handling.DROPPED, "an engine gets no passive instances"), _WORKS, "instance_group: passive"),
    **_rules(
        _OWN_PROFILES,
        _WORKS,
        f": instance_group.profile {_GRAPH_SPEC}",
        f"{_GRAPH_SPEC}: batch_size input input.dim graph_lower_bound",
        f"{_GRAPH_SPEC}.graph_lower_bound: batch_size input input.dim",
    ),
    **_rules(
        FieldRule(Handling.DROPPED, "every kind of GPU gets an engine of one graph"), _WORKS, ": cc_model_filenames"
    ),
    **_rules(_OWN_CODE, _WORKS, ": runtime"),
    **_rules(
        FieldRule(Handling.DROPPED, "an engine is verified without it"), _WORKS, "optimization.cuda: output_copy_stream"
    ),
    **_rules(_REWRITTEN, _WORKS, ": model_operations"),
    **_rules(_OWN_CODE, _PATH, ": model_operations.op_library_filename", "parameters[]: TRITON_BATCH_STRATEGY_PATH"),
    **_rules(
        FieldRule(
            Handling.DROPPED, "an agent would not find the files that were saved; spec.digest checks them instead"
        ),
        FieldRule(
            Handling.WARNED, "the model loads only if the runtime's image has the agent; NVIDIA's has only `checksum`"
        ),
        ": model_repository_agents model_repository_agents.agents",
        "model_repository_agents.agents: name parameters",
    ),
    **_rules(_OF_PYTHON, _PATH, "parameters[]: EXECUTION_ENV_PATH"),
    **_rules(_OF_PYTHON, _WORKS, "parameters[]: FORCE_CPU_ONLY_INPUT_TENSORS"),
    **_rules(
        _OF_ONNX_RUNTIME,
        _WORKS,
        "optimization: graph graph.level",
        f"{ACCELERATORS}: cpu_execution_accelerator",
        f"{ACCELERATORS}.cpu_execution_accelerator: name parameters",
        "parameters[]: execution_mode intra_op_thread_count inter_op_thread_count enable_mem_arena enable_mem_pattern",
        "parameters[]: memory.enable_memory_arena_shrinkage session.use_device_allocator_for_initializers",
        "parameters[]: cudnn_conv_algo_search gpu_mem_limit arena_extend_strategy do_copy_in_default_stream",
        # The `cuda` accelerator passes on any key, and `tensorrt` has many that tune how it splits and builds a graph.
        f"{GPU_ACCELERATOR}.parameters[]: *",
    ),
    **_rules(
        FieldRule(Handling.OPTION),
        _WORKS,
        f"{GPU_ACCELERATOR}.parameters[]: precision_mode max_workspace_size_bytes trt_builder_optimization_level",
        f"{GPU_ACCELERATOR}.parameters[]: trt_profile_min_shapes trt_profile_opt_shapes trt_profile_max_shapes",
    ),
    **_rules(
        FieldRule(Handling.DROPPED, "an engine is not calibrated; for INT8, quantize the graph itself"),
        _PATH,
        f"{GPU_ACCELERATOR}.parameters[]: int8_calibration_table_name int8_use_native_calibration_table",
    ),
    **_rules(
        FieldRule(Handling.DROPPED, "an engine's plugins come from its runtime"),
        _PATH,
        f"{GPU_ACCELERATOR}.parameters[]: trt_extra_plugin_lib_paths",
    ),
    **_rules(
        FieldRule(Handling.DROPPED, _NO_DLA),
        FieldRule(Handling.WARNED, _NO_DLA),
        f"{GPU_ACCELERATOR}.parameters[]: trt_dla_enable trt_dla_core",
    ),
    **_rules(
        _OF_ONNX_RUNTIME,
        FieldRule(Handling.WARNED, "a pod can write only under /tmp, and what it writes goes with the pod"),
        f"{GPU_ACCELERATOR}.parameters[]: trt_engine_cache_enable trt_engine_cache_path trt_timing_cache_enable",
        f"{GPU_ACCELERATOR}.parameters[]: trt_timing_cache_path trt_dump_subgraphs trt_dump_ep_context_model",
        f"{GPU_ACCELERATOR}.parameters[]: trt_ep_context_file_path",
    ),
}

UNKNOWN_FIELD_RULES = FieldRules(
    FieldRule(Handling.DROPPED, _NEWER), FieldRule(Handling.WARNED, f"{_NEWER}, and the runtime's Triton may not")
)
"""The rules for a field that only a later `tritonclient` has."""
