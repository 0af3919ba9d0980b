"""Imports the arguments of Triton, of KServe's Hugging Face server and of vLLM."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from enginefleet.api.spec.llm import DEFAULT_BATCH
from enginefleet.cli.kserve import advice
from enginefleet.cli.kserve.arguments import Arguments
from enginefleet.cli.kserve.draft import ModelDraft, ModelServer
from enginefleet.cli.kserve.section import NotImportableError
from enginefleet.engine.export_advice import export_command

_GENERATION = ("text_generation", "generate")
# Optimum's names for the tasks of KServe and of vLLM.
_EXPORTS = {
    **dict.fromkeys(("sequence_classification", "classify", "score"), "text-classification"),
    **dict.fromkeys(("text_embedding", "embed", "embedding"), "feature-extraction"),
    **{task: task.replace("_", "-") for task in ("token_classification", "question_answering", "fill_mask")},
}
_OF_ENCODERS = (
    *("return_probabilities", "return_raw_logits", "return_token_type_ids", "return_offsets_mapping"),
    *("tensor_input_names", "disable_special_tokens", "pooler_config", "override_pooler_config"),
)
_NUMBERS = {
    "maxSeqLen": ("max_model_len", "max_length"),
    "maxBatchSize": ("max_num_seqs",),
    "tensorParallelism": ("tensor_parallel_size", "tp"),
}
_SCALES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_DTYPES = {"half": "float16", "float": "float32", **{name: name for name in ("float16", "bfloat16", "float32")}}
_ADVICE = {
    r"(\w+_)?port|host|allow_(http|grpc|metrics)": "the ports are fixed",
    "model_control_mode|load_model|repository_poll_secs": "every model is loaded, and a change is a rollout",
    "api_key": "the router checks keys, from the Secret in access.tokenSecretName",
    "ssl_.*|grpc_use_ssl.*": "the router speaks TLS, from the Secret in access.tlsSecretName",
    "trust_remote_code": "a checkpoint's own code is never run",
    "quantization|q": "the checkpoint's own quantization is used",
    "chat_template|tokenizer(_revision)?": "the checkpoint's own is used, so put yours among its files",
    ".*lora.*": advice.ADAPTERS,
    "pipeline_parallel_size|pp|enable_expert_parallel": advice.ONE_NODE,
    "data_parallel.*|dp": advice.PARALLELISM["data"],
    "max_num_batched_tokens": "build.llm.maxNumTokens is like it, but also limits the length of a prompt",
    "enable_auto_tool_choice|tool_call_parser|reasoning_parser": "tool calls and reasoning stay in the answer's text",
    "backend": "TensorRT-LLM serves the model, and build.llm.backend chooses how",
    "dtype|max_model_len|max_length|max_num_seqs|tensor_parallel_size|tp": "build.llm does not take this value",
}


def model_location(server: ModelServer, arguments: Arguments) -> str:
    """Returns the directory or URI from which the server reads the model, if its arguments name one."""
    if server is ModelServer.TRITON:
        if len({value for flag in arguments.find("model_repository", "model_store") for value in flag.values}) > 1:
            raise NotImportableError("Triton is given several repositories: make one service of each")
        return arguments.take("model_repository", "model_store")
    if server is ModelServer.HUGGING_FACE:
        directory = arguments.take("model_dir")
        location = arguments.take("model_id") or directory
    else:
        location = arguments.take("model") or (arguments.positional.pop(0) if arguments.positional else "")
    if not location or location.startswith(("/", ".", "$", "{")) or "://" in location:
        return location
    revision = arguments.take("model_revision", "revision")
    return f"hf://{location}@{quote(revision, safe='')}" if revision else f"hf://{location}"


def check_task(draft: ModelDraft, server: ModelServer, arguments: Arguments) -> None:
    """Refuses a model whose arguments show that it does not generate text.

    Without such arguments the servers infer the task from the checkpoint, which is not available here.
    """
    stated = {key: arguments.take(key).lower() for key in ("task", "convert", "runner")}
    tasks = {key: task for key, task in stated.items() if task not in ("", "auto", "none")}
    if "text2text_generation" in tasks.values():
        raise NotImportableError("the task text2text_generation needs an encoder-decoder, and only decoders are served")
    for key, task in tasks.items():
        if task not in _GENERATION:
            raise _not_generative(f"--{key}={task}", _EXPORTS.get(task, "TASK"))
    if tasks:
        return
    for flag in arguments.find(*_OF_ENCODERS):
        raise _not_generative(flag.spelling, "TASK")
    if server is ModelServer.HUGGING_FACE or not arguments.find("chat_template", "tool_call_parser"):
        check = "`enginefleet validate --model` checks that against the checkpoint's config.json"
        draft.notes.append(f"its task: no argument names one, so text generation was assumed. {check}")


def _not_generative(sign: str, task: str) -> NotImportableError:
    export = f"Export it with {export_command(task=task)}, and serve it in the format onnx"
    return NotImportableError(f"{sign} is for a model that generates no text. {export}")


def import_limits(draft: ModelDraft, arguments: Arguments) -> None:
    for field, keys in _NUMBERS.items():
        if number := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM]?)", arguments.last(*keys)):
            draft.llm[field] = int(float(number[1]) * _SCALES[number[2]])
            arguments.drop(*keys)
    if (dtype := arguments.last("dtype")) in ("auto", *_DTYPES):
        draft.llm |= {"dtype": _DTYPES[dtype]} if dtype in _DTYPES else {}
        arguments.drop("dtype")
    if "maxSeqLen" not in draft.llm:
        draft.notes.append("a context above 8192 tokens: if clients need more, set build.llm.maxSeqLen")
    if "maxBatchSize" not in draft.llm:
        draft.notes.append(f"its batch size: {DEFAULT_BATCH} requests run at once. Raise build.llm.maxBatchSize")


def model_name_notes(draft: ModelDraft, arguments: Arguments, default: str) -> Iterator[str]:
    """Yields a note if clients must send another model name than before."""
    flags = arguments.find("served_model_name") or arguments.find("model_name")
    arguments.drop("served_model_name", "model_name")
    names = [name for flag in flags for name in flag.values] or [default]
    if others := [name for name in dict.fromkeys(names) if name != draft.name]:
        origin = f" ({flags[0].spelling})" if flags else ""
        yield f"the model name {', '.join(others)}{origin}: clients must now send `model: {draft.name}`"


def unused_argument_notes(server: ModelServer, arguments: Arguments) -> Iterator[str]:
    """Yields a note for each argument that was not imported. Values are left out, since one may be an API key."""
    what = "Triton's arguments" if server is ModelServer.TRITON else "the arguments of TensorRT-LLM's server"
    for word in arguments.positional:
        yield f"the argument {word[:80]!r}: the operator sets {what}"
    for flag in {flag.spelling: flag for flag in arguments.flags}.values():
        known = (sentence for keys, sentence in _ADVICE.items() if re.fullmatch(keys, flag.key))
        yield f"the argument {flag.spelling}: {next(known, f'the operator sets {what}')}"
