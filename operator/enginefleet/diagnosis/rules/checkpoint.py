"""Rules for a checkpoint that TensorRT-LLM, or the Hugging Face libraries under it, cannot load."""

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import DiagnosisRule

REFUSED = (
    DiagnosisRule(
        Reason.CORRUPT_CHECKPOINT,
        LinePattern(
            # The weights.
            "error while deserializing header",
            "(headertoolarge|headertoosmall|metadataincompletebuffer|invalidheaderdeserialization)",
            "pytorchstreamreader failed",
            "unable to load weights from pytorch checkpoint",
            "does not appear to have a file named",
            "no file named (pytorch_model|model safetensors)",
            "(no weight files found in|can t find a checkpoint index)",
            "(no such file or directory|filenotfounderror) ... safetensors $",
            "required but not provided tensors",
            "size mismatch for ... from checkpoint",
            "keyerror weight_map",
            # The configuration.
            "config file at ... is not a valid json file",
            "should have a model_type key",
            "missing required keys in (rope_scaling|rope_parameters)",
            "pre-quantized checkpoint must have quant_algo",
            "quantization config ... has no quant_method",
            "not a modelopt quant config",
            "config_groups is (not set|empty) in",
            "kvcache config in ... is different from",
            # The tokenizer.
            "can t load tokenizer for",
            "couldn t instantiate the backend tokenizer",
            "converting from (sentencepiece and|) tiktoken failed",
            "(sentencepiece_processor cc ... parsefromarray|could not parse modelproto from)",
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.UNSUPPORTED_MODEL,
        LinePattern(
            "unsupported model architecture",
            "(unknown|unsupported) architecture for automodelfor(causallm|multimodalencoder)",
            "model architecture(|s) ... (is|are) not supported",
            "does not support (autoconfig|from_hugging_face)",
            "transformers does not recognize this architecture",
            "unrecognized configuration class",
            "(contains custom code which must be executed|requires you to execute the ... file in that repo)",
            "unsupported (rotary scaling|position embedding) type",
            "unsupported (quantization_config|weights_quant_strategy|inputs_quant_strategy|kv_cache_scheme)",
            "unsupported (quant_bits|group_size)",
            "(is not a valid quantalgo|unknown quantization type got)",
            "fp8_block_scales only supports block_size",
            "declares group_size ... but tensorrt-llm supports",
            "is allowed for pre-quantized checkpoint",
            "requires transformers ... but found transformers",
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.SOURCE_NOT_FOUND,
        LinePattern("please provide a hugging face model as the input", "can t load the configuration of"),
        errors_only=True,
    ),
)

# JSON parsers name no file, so only the traceback shows that it was a checkpoint's.
SUSPECTED = (
    DiagnosisRule(
        Reason.CORRUPT_CHECKPOINT,
        LinePattern("jsondecodeerror", "exception (expected value|eof while parsing) ... line"),
        errors_only=True,
        given=LinePattern("file ... (tokenization_utils_base|tokenization_utils_fast|tokenization_auto|utils hub) py"),
    ),
)
