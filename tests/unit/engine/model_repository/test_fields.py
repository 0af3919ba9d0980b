"""Each field of Triton's ModelConfig works in a pod, or is named by `validate` and by `import`."""

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from enginefleet.engine.model_repository.config.field_table import FIELD_RULES, GPU_ACCELERATOR, Handling
from enginefleet.engine.model_repository.config.fields import field_notes, strip_for_engine
from enginefleet.engine.model_repository.served.engine_config import engine_config
from enginefleet.engine.model_repository.source.contents import read_repository
from tests.unit.engine.model_repository.repositories import (
    DOUBLE,
    MIXING,
    graph,
    imported_spec,
    ports,
    said,
    saved,
    validate,
    verified,
)
from tests.unit.engine.model_repository.test_engine_config import graph_with, verified_interface

NET = f'backend: "onnxruntime" max_batch_size: 8 {ports()}'
PLAN = 'platform: "tensorrt_plan"'
KEPT = {"net": {"backend": "onnxruntime"}}


def paths(message, prefix=""):
    for field in message.fields:
        yield prefix + field.name
        inner = field.message_type
        if inner and inner.GetOptions().map_entry:
            inner = inner.fields_by_name["value"].message_type
        yield from paths(inner, f"{prefix}{field.name}.") if inner else ()


def parsed(text):
    return text_format.Parse(text, ModelConfig())


def parameter(key, value):
    return f' parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def accelerated(name="tensorrt", **keys):
    given = " ".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in keys.items())
    return (
        f'{NET} optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: "{name}" {given} }} }} }}'
    )


def alone(directory, config, model=DOUBLE, **files):
    gone = dict.fromkeys(("all/config.pbtxt", "before/config.pbtxt", "before/1/model.py"))
    return saved(directory, gone | {"net/config.pbtxt": config, "net/1/model.onnx": model} | files)


def test_the_table_has_rules_for_exactly_the_fields_of_the_schema():
    assert set(paths(ModelConfig.DESCRIPTOR)) == {path.partition("[")[0] for path in FIELD_RULES}


def stating(path):
    """A configuration in which only this field has a value."""
    config = message = ModelConfig()
    fields, _, key = path.removesuffix("]").partition("[")
    for name in fields.split("."):
        field, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            index = (key or "some") if field.message_type.fields[0].type == field.TYPE_STRING else 1
            if not field.message_type.fields[1].message_type:
                value[index] = "/far/away"
            elif hasattr(message := value[index], "string_value"):
                message.string_value = "/far/away"
        elif field.message_type:
            (message := value.add() if hasattr(value, "add") else value).SetInParent()
        else:
            one = "/far/away" if field.type == field.TYPE_STRING else field.type == field.TYPE_BOOL or 1
            value.append(one) if hasattr(value, "append") else setattr(message, name, one)
    return config


def test_whatever_an_engine_loses_is_named_and_whatever_works_is_kept():
    for path, rules in FIELD_RULES.items():
        stripped, handling = stating(path), rules.engine.handling
        strip_for_engine(stripped)
        named = [note.subject for note in field_notes(stating(path), (), for_engine=True)]
        if handling in (Handling.WORKS, Handling.WARNED, Handling.DROPPED):
            assert (stripped == stating(path)) == (handling is not Handling.DROPPED), path
            assert bool(named) == (handling is not Handling.WORKS), path
        if rules.unchanged.handling in (Handling.WARNED, Handling.PATH):
            assert list(field_notes(stating(path), (), for_engine=False)), path


def test_a_field_of_a_later_schema_is_named_and_reaches_no_engine():
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelConfig.DESCRIPTOR.file.serialized_pb)
    (batching,) = (message for message in file.message_type if message.name == "ModelDynamicBatching")
    batching.field.add(name="patience", number=99, type=descriptor_pb2.FieldDescriptorProto.TYPE_INT32, label=1)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    later = message_factory.GetMessageClass(pool.FindMessageTypeByName("inference.ModelConfig"))
    config = later(dynamic_batching={"patience": 3, "priority_levels": 2})
    for for_engine in (True, False):
        assert [note.subject for note in field_notes(config, (), for_engine=for_engine)] == [
            "dynamic_batching.patience"
        ]
    strip_for_engine(config)
    assert config == later(dynamic_batching={"priority_levels": 2})


def test_a_field_that_our_schema_lacks_is_refused_by_its_name(tmp_path):
    (problem,) = validate(alone(tmp_path, f"{NET} dynamic_batching {{ patience: 3 }}"))["problems"]
    assert all(words in problem["message"] for words in ('no field named "patience"', "newer than the schema"))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (f"{NET} response_cache {{ enable: true }}", "response_cache.enable: this has no effect"),
        (f"{NET} instance_group {{ rate_limiter {{ priority: 2 }} }}", "instance_group.rate_limiter: "),
        (f"{NET} instance_group {{ gpus: [0, 1] }}", "instance_group.gpus: a pod has one GPU"),
        (f"{NET} instance_group [{{ kind: KIND_CPU count: 9 }}, {{ count: 2 }}]", "only its 2 instances on the GPU"),
        (f'{NET} model_repository_agents {{ agents {{ name: "checksum" }} }}', "model_repository_agents: "),
        (NET + parameter("intra_op_thread_count", 2), "parameters[intra_op_thread_count]: an engine has no such"),
        (f"{NET} version_policy {{ specific {{ versions: [1, 4] }} }}", "version 4 has no files"),
        (f"{NET} version_policy {{}}", "write `all {}`"),
        (accelerated(precision_mode="INT8"), "[precision_mode]: 'INT8' is not a valid value for `precision`"),
        (accelerated(max_workspace_size_bytes="1GB"), "'1GB' is not a valid value for `workspaceMiB`"),
        (accelerated("cuda", use_tf32=0), "[use_tf32]: an engine has no such"),
        (accelerated(trt_profile_min_shapes="x:1x4"), "[trt_profile_min_shapes]: 'x:1x4' is not a valid value"),
        (accelerated(**{f"trt_profile_{c}_shapes": "old:1x4" for c in ("min", "opt", "max")}), "has other profiles"),
    ],
    ids=lambda value: value[:30],
)
def test_both_commands_name_what_changes(tmp_path, config, words):
    assert words in said(alone(tmp_path, config))
    assert words in imported_spec(tmp_path)[1]


def test_nothing_is_said_of_what_works(tmp_path):
    config = f'{NET} metric_tags {{ key: "team" value: "a" }} instance_group {{ count: 2 gpus: 0 kind: KIND_GPU }}'
    config += parameter("classes", "cat/dog") + parameter("execution_context_allocation_strategy", "STATIC")
    assert said(alone(tmp_path, config)) == ""
    assert imported_spec(tmp_path)[1] == ""
    served = engine_config(graph_with(tmp_path, config), [verified_interface(batches=True)])
    assert served.parameters == parsed(config).parameters
    assert served.metric_tags == {"team": "a"}


def test_the_accelerators_settings_become_options(tmp_path):
    shapes = {"min": "x:1x4,x:3x4", "opt": "x:2x4,x:5x4", "max": "x:2x4, x:8x4"}
    keys = {f"trt_profile_{corner}_shapes": text for corner, text in shapes.items()}
    keys |= {"precision_mode": "FP16", "max_workspace_size_bytes": 10**9, "trt_builder_optimization_level": 0}
    spec, notes = imported_spec(alone(tmp_path, accelerated(**keys)))
    profiles = [{"x": {"min": [a, 4], "opt": [b, 4], "max": [c, 4]}} for a, b, c in ((1, 2, 2), (3, 5, 8))]
    assert spec["models"] == {
        "net": {"precision": "fp16", "profiles": profiles, "workspaceMiB": 954, "optimizationLevel": 0}
    }
    assert notes == ""
    assert said(tmp_path, **spec) == ""
    assert f"{GPU_ACCELERATOR.rpartition('.')[2]}.parameters[precision_mode]: " in said(tmp_path)
    assert "`precision: fp16`" not in said(tmp_path, build={"precision": "fp16"})


@pytest.mark.parametrize("kind", ["KIND_CPU", "KIND_MODEL"])
def test_a_model_on_the_cpu_stays_there_or_becomes_one_instance(tmp_path, kind):
    config = f"{NET} instance_group {{ kind: {kind} count: 12 }}"
    spec, notes = imported_spec(alone(tmp_path, config))
    assert spec["models"] == KEPT
    assert "on the CPU" in notes
    assert said(tmp_path, **spec) == ""
    assert "from the CPU to 1 instance on the GPU" in said(tmp_path)
    assert [member.instances for member in read_repository(tmp_path).members()] == [None]
    assert [
        g.count
        for g in engine_config(read_repository(tmp_path).graphs[0], [verified_interface(batches=True)]).instance_group
    ] == [1]


def test_what_has_no_room_in_models_is_named(tmp_path):
    configs = [accelerated(precision_mode="FP16")] * 2 + [f"{NET} instance_group {{ kind: KIND_CPU }}"] * 15
    for number, config in enumerate(configs):
        saved(tmp_path, {f"m{number:02}/config.pbtxt": config, f"m{number:02}/1/model.onnx": DOUBLE})
    spec, notes = imported_spec(tmp_path)
    assert len(spec["models"]) == 16
    assert spec["models"]["m00"] == {"precision": "fp16"}
    assert "model 'm01': gpu_execution_accelerator.parameters[precision_mode]" in notes


def pod_config(directory, monkeypatch, files):
    repository = verified(directory, monkeypatch, files).repository
    return parsed(repository.texts["net/config.pbtxt"]), repository.source_files


def test_a_model_without_an_engine_gets_the_instances_of_one_gpu(tmp_path, monkeypatch):
    groups = "instance_group [{ gpus: 0 }, { gpus: [2, 3] count: 2 }, { gpus: 3 }, { kind: KIND_CPU }]"
    config, _ = pod_config(tmp_path, monkeypatch, {"net/config.pbtxt": f"{NET} {groups}", "net/1/model.onnx": DOUBLE})
    assert config == parsed(f"{NET} instance_group [{{ gpus: 0 count: 2 }}, {{ gpus: 0 }}, {{ kind: KIND_CPU }}]")


def fixed(rows):
    return graph("y = Add(x, x)", f"(float[{rows}, 4] x) => (float[{rows}, 4] y)")


@pytest.mark.parametrize(("rows", "batch", "dims"), [(1, 1, [4]), (3, 0, [3, 4])])
def test_a_fixed_first_axis_may_stand_for_the_batch(tmp_path, rows, batch, dims):
    spec, _ = imported_spec(alone(tmp_path, f"{PLAN} max_batch_size: {rows} {ports()}", fixed(rows)))
    engine = verified_interface(batches=False).replace(
        accepted_shapes=[{"x": dict.fromkeys(("min", "opt", "max"), (rows, 4))}]
    )
    served = engine_config(
        read_repository(tmp_path).graphs[0], [type(engine).model_validate(engine.model_dump(warnings=False))]
    )
    assert "models" not in spec
    assert read_repository(tmp_path).interfaces()["net"].inputs[0].shape == [rows, 4]
    assert served.max_batch_size == batch
    assert served.input[0].dims == dims
    assert served.output[0].dims == dims


def test_a_batch_that_the_graph_cannot_take_has_a_remedy_that_works(tmp_path):
    (problem,) = validate(alone(tmp_path, f"{PLAN} max_batch_size: 8 {ports()}", fixed(1)))["problems"]
    assert "set max_batch_size to 0 and its dims to [1, 4]" in problem["message"]
    assert validate(alone(tmp_path, f"{PLAN} {ports(dims='[1, 4]')}", fixed(1)))["valid"]


def test_no_prebuilt_plan_reaches_a_pod(tmp_path, monkeypatch):
    config = f'{PLAN} max_batch_size: 1 {ports()} default_model_filename: "a.bin" instance_group {{ profile: "0" }}'
    files = {"net/config.pbtxt": config, "net/1/a.bin": b"plan", "net/1/t4.plan": b"plan", "net/1/a.onnx": fixed(1)}
    config, placed = pod_config(tmp_path, monkeypatch, files)
    assert config == parsed(f'backend: "onnxruntime" {ports(dims="[1, 4]")} instance_group {{}}')
    assert placed == {"net/1/a.onnx": "net/1/a.onnx", "net/1/model.onnx": "net/1/a.onnx"}


GAIN = graph("y = Mul(x, gain)", "(float[n, 4] x, float[1] gain) => (float[n, 4] y) <float[1] gain = {2}>")
WHOLE = f'{ports(dims="[-1, 4]")} input {{ name: "gain" data_type: TYPE_FP32 dims: 1'


@pytest.mark.parametrize(
    ("config", "model", "words"),
    [
        (f"{WHOLE} optional: true }}", GAIN, "takes no optional input"),
        (f"{WHOLE} }}", GAIN, "takes the place of an initializer"),
        (f'{PLAN} input {{ name: "x" is_shape_tensor: true }}', DOUBLE, "no engine is built for shape tensors"),
    ],
    ids=["optional", "initializer", "shape tensor"],
)
def test_what_only_onnx_runtime_can_do_stays_there(tmp_path, config, model, words):
    assert words in validate(alone(tmp_path, config, model))["problems"][0]["message"]
    spec, notes = imported_spec(tmp_path)
    assert spec["models"] == KEPT
    assert words in notes
    assert validate(tmp_path, **spec)["valid"]


@pytest.mark.parametrize("field", ["is_non_linear_format_io", "is_shape_tensor"])
def test_what_only_a_prebuilt_plan_can_do_is_refused(tmp_path, field):
    alone(tmp_path, f'{PLAN} max_batch_size: 8 input {{ name: "x" {field}: true }}')
    assert field in validate(tmp_path, models=KEPT)["problems"][0]["message"]
    assert field in imported_spec(tmp_path)[1]


def test_a_batcher_that_is_turned_off_is_named_and_takes_the_image_format_along(tmp_path):
    config = NET.replace("dims", "format: FORMAT_NCHW dims", 1) + " dynamic_batching { priority_levels: 2 }"
    for options in ({}, KEPT):
        notes = said(alone(tmp_path, config, MIXING), models=options)
        assert "dynamic_batching, input.format: each request runs alone" in notes
    assert not engine_config(read_repository(tmp_path).graphs[0], [verified_interface(batches=False)]).input[0].format


def test_an_engines_limits_are_named_and_a_warm_up_beyond_them_goes(tmp_path):
    warmup = 'model_warmup {{ name: "{0}" batch_size: 1 inputs {{ key: "x" value {{ dims: {0} zero_data: true }} }} }}'
    config = (
        f"max_batch_size: 8 {ports(dims='-1')} {warmup.format(4)} {warmup.format(70000)} instance_group {{ count: 3 }}"
    )
    notes = said(alone(tmp_path, config, graph("y = Relu(x)", "(float[n, t] x) => (float[n, t] y)")))
    assert "input 'x': the engine takes only [1, 1] to [8, " in notes
    assert "model_warmup '70000'" in notes
    assert "model_warmup '4'" not in notes
    (kept,) = engine_config(read_repository(tmp_path).graphs[0], [verified_interface(batches=True)]).model_warmup
    assert kept.name == "4"
    assert kept.count == 3


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/srv/models/before/1/model.py", "is the relative path 'repository/before/1/model.py'"),
        ("./models/before/1", "is the relative path 'repository/before/1'"),
        ("/opt/envs/text.tar.gz", "only if the runtime's image does"),
        ("repository/before/1/model.py", None),
        ("team/before", None),
        ("https://example.test/before/1", None),
    ],
)
def test_a_path_on_the_users_machine_is_named(tmp_path, path, words):
    config = f'backend: "python" max_batch_size: 8 {ports()} {parameter("vocabulary", path)}'
    notes = said(saved(tmp_path, {"before/config.pbtxt": config}))
    assert words in notes if words else not notes
