"""The settings of an engine and of a server.

Each setting is declared once, here. Its flag, its keyword of `LLM` and its argument under Ray Serve come from that.
"""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from vattn.runtime import setting_values as parse
from vattn.runtime.errors import ConfigError
from vattn.runtime.sampling_params import MAX_CHOICES
from vattn.runtime.vllm_flags import FLAGS, QUANTIZATION_ALIASES
from vattn.runtime.vllm_settings import flag_spelling, translate
from vattn.workers.spec.model_config import ModelConfig, read_model_config
from vattn.workers.spec.pooling.config import PoolingSettings
from vattn.workers.spec.speculation.config import Speculation
from vattn.workers.spec.speculation.reading import read_speculation
from vattn.workers.spec.vision import DEFAULT_MAX_IMAGES, VisionSettings


def setting(default: Any, parser: parse.Parser, help: str) -> Any:
    return field(default=default, metadata={"parse": parser, "help": help})


def parse_settings(settings: Any) -> None:
    for each in fields(settings):
        value = getattr(settings, each.name)
        if value is None and each.default is None:
            continue
        try:
            object.__setattr__(settings, each.name, each.metadata["parse"](value))
        except ValueError as expected:
            flag = "MODEL" if each.name == "model" else flag_spelling(each.name)
            raise ConfigError(f"{each.name} ({flag}) must be {expected}, not {value!r}.") from None


def _gpu_token_budget(model: ModelConfig | None) -> int:
    """A GPU computes 8192 tokens of a narrow model about as fast as the host launches their kernels.

    No stream waits for a pooling model's step, so it may be as large as keeps the activations to a wide model's size.
    A narrow mixture of experts gains from larger steps too, since each expert gets only a small share of their tokens.
    """
    if not model or model.hidden_size > 2048 or not (model.pooling or model.moe):
        return 8192
    return 16384 if model.moe or model.hidden_size > 1024 else 32768


@dataclass(frozen=True)
class ServerLimits:
    """Limits on what a server accepts from its clients. They do not apply to a program's own calls to an engine."""

    max_body_size: int | str = setting("32MiB", parse.size, "The largest HTTP body or gRPC request.")
    max_response_size: int | str = setting("512MiB", parse.size, "The largest response, estimated from its tokens.")
    max_json_depth: int = setting(128, parse.number(int, 4, 512), "The deepest nesting of JSON.")
    max_prompts: int = setting(16384, parse.count, "The most prompts in a call.")
    max_n: int = setting(1024, parse.number(int, 1, MAX_CHOICES), "The most choices for a prompt.")
    max_choices: int = setting(32768, parse.count, "The most choices in a call: its prompts times n.")
    max_call_tokens: int = setting(2**26, parse.count, "The most prompt tokens in a call, each counted n times.")
    max_stop_strings: int = setting(128, parse.number(int, 0), "The most stop strings for a prompt.")
    max_stop_length: int = setting(1024, parse.count, "The most characters in a stop string.")
    max_stop_token_ids: int = setting(256, parse.number(int, 0), "The most entries in stop_token_ids.")
    max_logit_bias: int = setting(4096, parse.number(int, 0), "The most entries in logit_bias.")
    max_bad_words: int = setting(128, parse.number(int, 0), "The most entries in bad_words.")
    max_bad_word_length: int = setting(1024, parse.count, "The most characters in one of bad_words.")
    max_allowed_token_ids: int = setting(2**18, parse.number(int, 0), "The most entries in allowed_token_ids.")
    max_image_memory: int | str = setting(
        "8GiB", parse.size, "The most host memory for the resized images of unfinished requests."
    )
    max_waiting_requests: int = setting(
        4096, parse.number(int, 0), "Requests that may wait, beyond those that can run at once. Each choice counts."
    )
    max_stored_responses: int = setting(
        10_000, parse.number(int, 0), "The most responses that /v1/responses keeps. 0 keeps none."
    )
    max_stored_size: int | str = setting("256MiB", parse.size, "The most memory for those, with their conversations.")
    send_timeout: float = setting(120, parse.seconds, "Seconds after which a client that reads nothing is dropped.")
    shutdown_timeout: float = setting(
        30, parse.number(float, 0, 1e6), "Seconds that running requests have to finish, after SIGTERM."
    )

    def __post_init__(self) -> None:
        parse_settings(self)


@dataclass(frozen=True)
class HttpSettings:
    """How the HTTP server appears to browsers, proxies and Prometheus, and what it logs."""

    allowed_origins: Sequence[str] | None = setting(
        None, parse.text_list, "The origins whose pages may call the server from a browser, as a JSON list; * for all."
    )
    allowed_methods: Sequence[str] = setting("*", parse.text_list, "The HTTP methods that those pages may use.")
    allowed_headers: Sequence[str] = setting("*", parse.text_list, "The headers that those pages may send.")
    allow_credentials: bool = setting(False, parse.switch, "Let those pages send cookies.")
    root_path: str | None = setting(None, parse.url_path, "The path under which a proxy serves the routes.")
    public_metrics: bool = setting(False, parse.switch, "Answer /metrics without the API key.")
    disable_uvicorn_access_log: bool = setting(False, parse.switch, "Log no line for each HTTP request.")
    disable_access_log_for_endpoints: str | None = setting(
        None, parse.text, "Routes to leave out of the access log, such as /health,/metrics."
    )
    uvicorn_log_level: str = setting(
        "info",
        parse.choice("info", "warning", "error", "critical", debug="info", trace="info"),
        "A level above info turns the access log off, and changes nothing else.",
    )

    def __post_init__(self) -> None:
        parse_settings(self)

    @property
    def writes_access_log(self) -> bool:
        return self.uvicorn_log_level == "info" and not self.disable_uvicorn_access_log


@dataclass(frozen=True)
class UpdateSettings:
    """What the clients of `vattn serve` may change in its models. Each route exists only if its setting is on."""

    allow_runtime_lora_updating: bool = setting(
        False, parse.switch, "Let clients load and unload LoRA adapters, from any folder that the server can read."
    )
    weight_transfer_config: dict[str, str] | None = setting(  # noqa: RUF009
        None, parse.weight_transfer, 'Let a trainer send new weights: {"backend": "nccl"} or {"backend": "ipc"}.'
    )
    weight_transfer_timeout: float = setting(
        300, parse.seconds, "Seconds without a word from the trainer, after which its update is given up."
    )

    def __post_init__(self) -> None:
        parse_settings(self)


@dataclass(frozen=True)
class EngineConfig:
    """Creating one checks each value, and converts it if it was given as text."""

    model: str = field(metadata={"parse": parse.text})
    revision: str | None = setting(None, parse.text, "The branch, tag or commit of a model on the Hub.")
    hf_overrides: dict[str, Any] | None = setting(  # noqa: RUF009
        None, parse.json_object, "Keys that replace those of the model's config.json, as a JSON object."
    )
    tokenizer: str | None = setting(None, parse.text, "A tokenizer's folder or Hub name, if not the model's.")
    skip_tokenizer_init: bool = setting(False, parse.switch, "Load no tokenizer: token ids in, token ids out.")
    chat_template: str | None = setting(None, parse.text, "A Jinja chat template, or its file, if not the tokenizer's.")
    default_chat_template_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, parse.json_object, "Variables for the chat template, as JSON. A request's own take precedence."
    )
    tool_call_parser: str | None = setting(
        None, parse.text, "The format of tool calls, such as hermes or qwen3_coder, if not the one that is detected."
    )
    reasoning_parser: str | None = setting(
        None, parse.text, "The format of reasoning, such as qwen3 or mistral, if not the one that is detected."
    )
    trust_remote_code: bool = setting(
        False, parse.switch, "Let a model or tokenizer run Python code that comes with it."
    )
    load_format: str = setting(
        "auto", parse.choice("auto", "dummy", safetensors="auto"), "auto reads safetensors; dummy makes random weights."
    )
    runner: str = setting(
        "auto",
        parse.choice("auto", "generate", "pooling"),
        "generate gives text, and pooling embeddings or scores. auto pools for encoders and sentence-transformers.",
    )
    convert: str = setting(
        "auto", parse.choice("auto", "embed", none="auto"), "embed makes any model give embeddings, without its head."
    )
    pooler_config: dict[str, Any] | None = setting(  # noqa: RUF009
        None, parse.json_object, "A pooling model's pooling_type, use_activation and dimensions, as a JSON object."
    )
    language_model_only: bool = setting(False, parse.switch, "Load no vision tower, and refuse images.")
    limit_mm_per_prompt: dict[str, Any] | None = setting(  # noqa: RUF009
        None, parse.media_limits, 'The most images in a prompt, as in {"image": 4}. By default 999.'
    )
    mm_processor_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, parse.json_object, "Settings of the model's image processor, such as max_pixels, as a JSON object."
    )
    allowed_media_domains: Sequence[str] | None = setting(
        None, parse.text_list, "The hosts that images may be downloaded from. By default, none."
    )
    allowed_local_media_path: str | None = setting(
        None, parse.text_or_nothing, "The folder that file: URLs may read images from. By default, none."
    )
    max_image_size: int | str = setting("32MiB", parse.size, "The largest image file.")
    max_image_pixels: int = setting(2**26, parse.count, "The most pixels in an image, before it is resized.")
    device: str = setting("auto", parse.device, "cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    dtype: str = setting(
        "auto",
        parse.choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "bfloat16, float16 or float32; auto is the checkpoint's 16-bit type on a GPU (for Gemma, always bfloat16) and "
        "float32 on a CPU.",
    )
    quantization: str | None = setting(
        None,
        parse.choice("fp8", "awq", "gptq", "mxfp4", "modelopt", **QUANTIZATION_ALIASES),
        "fp8 quantises the weights as they load. A quantised checkpoint needs no flag, and must match any given.",
    )
    seed: int | None = setting(
        None, parse.number(int, 0), "The seed for dummy weights, and for requests that have none."
    )
    generation_config: str | None = setting(
        None, parse.text, "Take sampling defaults from generation_config.json: auto for the model's, or a folder's."
    )
    override_generation_config: dict[str, Any] | None = setting(  # noqa: RUF009
        None, parse.json_object, "Sampling defaults, as a JSON object with the keys of generation_config.json."
    )

    max_model_len: int | None = setting(
        None,
        parse.context_length,
        "The longest prompt plus output, such as 32k. auto is the model's, or as much as the cache can hold.",
    )
    max_num_seqs: int | None = setting(None, parse.count, "Requests that run at once: 1024 on a GPU, 128 on a CPU.")
    max_num_batched_tokens: int | None = setting(
        None, parse.token_count, "Tokens in a step: 8192 on a GPU, or up to 32768 for narrow models; 512 on a CPU."
    )
    schedule_by_max_tokens: bool = setting(
        True, parse.switch, "Order and pace a call's unstreamed prompts by max_tokens, so that the call ends sooner."
    )
    piggyback_steps: int = setting(
        4,
        parse.number(int, 0),
        "The most steps in which a streamed prompt gets small chunks beside decodes; 0 for off.",
    )
    stream_step_seconds: float = setting(
        0.08, parse.number(float, 0), "The longest that a step should take while a stream waits for it; 0 for no limit."
    )
    speculative_config: dict[str, Any] | None = setting(  # noqa: RUF009
        None,
        parse.json_object_or_off,
        "Speculative decoding, as JSON: its method and num_speculative_tokens, at least.",
    )
    max_logprobs: int = setting(20, parse.logprob_count, "How many of the likeliest tokens a request may ask for.")
    logprobs_mode: str = setting(
        "raw_logprobs",
        parse.choice("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"),
        "What logprobs holds: raw_logprobs, raw_logits, or as processed_..., after penalties, temperature and top-p.",
    )

    enable_lora: bool = setting(False, parse.switch, "Let requests use LoRA adapters.")
    lora_modules: Sequence[str] | None = setting(
        None, parse.lora_modules, "Adapters that clients ask for by name, each as NAME=PATH or as a JSON object."
    )
    max_lora_rank: int = setting(64, parse.number(int, 1, 512), "The largest rank of an adapter.")
    max_loras: int = setting(32, parse.number(int, 1, 512), "The most adapters on the device, and so in a step.")
    max_cpu_loras: int | None = setting(
        None, parse.count, "How many adapters stay in host memory, besides the named. By default, --max-loras."
    )

    kv_cache_dtype: str = setting(
        "auto", parse.choice("auto", "fp8", fp8_e4m3="fp8"), "auto is --dtype; fp8 takes half the memory of 16 bits."
    )
    kv_cache_memory: int | str | None = setting(
        None,
        parse.size,
        "The most memory that each worker's KV cache may take, such as 512MiB. On a CPU, a quarter of the RAM.",
    )
    gpu_memory_utilization: float | None = setting(
        None,
        parse.number(float, 0, 1, low_allowed=False),
        "The largest share of a GPU for weights, activations and cache. By default 0.92, or with a single worker, all "
        "but 3 GiB if that is more.",
    )
    enable_prefix_caching: bool = setting(True, parse.switch, "Reuse the cache of prompts that share a prefix.")
    kv_cache_idle_seconds: float = setting(
        60.0,
        parse.number(float, 0),
        "An engine that has been idle this long gives its cached pages back to the device.",
    )
    kv_offloading_size: int | str | None = setting(
        None, parse.size_in_gib, "Host memory for evicted prefixes, over all workers: a size, or a number of GiB."
    )
    kv_layout: str = setting(
        "interleaved",
        parse.choice("interleaved", "per-layer", per_layer="per-layer"),
        "interleaved keeps a token's layers together; per-layer gives each layer's K and V pages of their own.",
    )
    page_size: int | str | None = setting(
        None, parse.size, "The size of a small page: 2MiB on a GPU, 64KiB to 2MiB on a CPU."
    )
    background_mapping: bool = setting(True, parse.switch, "Map pages a step ahead, on a thread of their own.")
    deferred_reclamation: bool = setting(
        True, parse.switch, "Leave a finished request's pages mapped for the next one."
    )
    eager_allocation: bool = setting(True, parse.switch, "Keep a free slot mapped, and spare pages, for new requests.")

    attention_backend: str = setting(
        "auto",
        parse.text,
        "The prefill kernel: hopper, flash-attn, torch-flash, torch-cudnn, triton, torch-sdpa or module:Class.",
    )
    hopper_kernels: bool = setting(
        True, parse.switch, "On Hopper, use vattn's CUDA kernels if they build. Otherwise those of other GPUs run."
    )
    enforce_eager: bool = setting(False, parse.switch, "Use no CUDA graphs.")

    tensor_parallel_size: int = setting(
        1, parse.count, "The number of workers that the model and its cache are split over."
    )
    pipeline_parallel_size: int = setting(
        1, parse.count, "The number of stages that the layers are split over. Each has its own tensor-parallel workers."
    )
    data_parallel_size: int = setting(
        1, parse.count, "The number of engines that share the requests. Each has the whole model, on its own workers."
    )
    enable_expert_parallel: bool = setting(
        False, parse.switch, "Give each tensor-parallel rank whole experts, in place of a slice of every expert."
    )
    disable_custom_all_reduce: bool = setting(
        False, parse.switch, "Leave every all-reduce to NCCL, and do not try torch's symmetric memory for small steps."
    )
    distributed_executor_backend: str = setting(
        "auto",
        parse.choice("auto", "uni", "mp", "ray"),
        "Where workers run: uni in this process, mp in subprocesses, ray in actors. auto is uni for one, else ray.",
    )
    ranks_per_gpu: int = setting(1, parse.count, "For testing: let this many workers share each GPU.")
    placement_timeout: float | None = setting(
        None, parse.seconds, "Seconds to wait for Ray to find the GPUs: 900 if the cluster can grow, else 15."
    )
    load_timeout: float | None = setting(
        None, parse.seconds, "Seconds that worker processes may take to load: 3600 at first, and later 600 or more."
    )
    step_timeout: float | None = setting(
        None, parse.seconds, "Seconds after which a worker process's step counts as hung: 60 on a GPU, 600 on a CPU."
    )
    max_worker_restarts: int = setting(
        5, parse.number(int, 0), "How often in a row lost workers are replaced without progress; 0 for never."
    )
    keep_memory_on_restart: bool = setting(
        False, parse.switch, "Hold the workers' weights and cache in the driver too, so that new workers can map them."
    )

    def __post_init__(self) -> None:
        parse_settings(self)
        if self.num_workers > 1 and self.distributed_executor_backend == "uni":
            raise ConfigError("--distributed-executor-backend uni runs one worker; use ray or mp for more.")
        if self.keep_memory_on_restart and self.distributed_executor_backend == "uni":
            raise ConfigError("--keep-memory-on-restart needs worker processes: --distributed-executor-backend mp.")
        if self.attention_backend == "hopper" and not self.hopper_kernels:
            raise ConfigError("--attention-backend hopper does not work with --no-hopper-kernels. Leave out one.")
        if self.lora_modules and not self.enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora.")
        if self.enable_lora and self.speculative_config:
            raise ConfigError("--enable-lora does not work with --speculative-config. Leave out one of them.")
        # Ray gives each replica whole GPUs, so only subprocesses can share one between replicas.
        sharing = self.num_workers if self.distributed_executor_backend == "mp" else self.workers_per_engine
        if sharing % self.ranks_per_gpu:
            raise ConfigError(
                "--ranks-per-gpu must divide --tensor-parallel-size times --pipeline-parallel-size, or with "
                "--distributed-executor-backend mp, that times --data-parallel-size."
            )

    @property
    def adapter_paths(self) -> dict[str, str]:
        """--lora-modules, by name."""
        return dict(each.split("=", 1) for each in self.lora_modules or ())

    @property
    def workers_per_engine(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def num_workers(self) -> int:
        return self.workers_per_engine * self.data_parallel_size

    @property
    def executor_backend(self) -> str:
        """--distributed-executor-backend, with auto resolved."""
        if self.distributed_executor_backend != "auto":
            return self.distributed_executor_backend
        return "ray" if self.num_workers > 1 else "mp" if self.keep_memory_on_restart else "uni"

    @property
    def runs_in_process(self) -> bool:
        """Whether its one worker shares the driver's process."""
        return self.executor_backend == "uni"

    def read_model(self) -> ModelConfig:
        pooling = PoolingSettings(self.runner, self.convert, self.pooler_config)
        max_images = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
        vision = VisionSettings(0 if self.language_model_only else max_images, self.mm_processor_kwargs)
        return read_model_config(self.model, self.revision, self.trust_remote_code, self.hf_overrides, pooling, vision)

    def read_speculation(self, model: ModelConfig) -> Speculation | None:
        given = self.speculative_config
        return read_speculation(given, model, self.tensor_parallel_size) if given else None

    def step_limits(self, on_gpu: bool, model: ModelConfig | None = None) -> tuple[int, int]:
        """The most requests and the most tokens in a step, with the defaults for the device and for the model."""
        tokens = self.max_num_batched_tokens or (_gpu_token_budget(model) if on_gpu else 512)
        return min(self.max_num_seqs or (1024 if on_gpu else 128), tokens), tokens

    @classmethod
    def of(cls, model: Any, **settings: Any) -> "EngineConfig":
        """Like the constructor, but it also takes vLLM's keywords, and suggests a name for a misspelt one."""
        names = [each.name for each in fields(cls)]
        settings = translate(settings, names)
        for name in settings.keys() - names:
            near = difflib.get_close_matches(name, [*names, *FLAGS], 1)
            hint = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(names[1:])}."
            raise ConfigError(f"There is no setting {name!r}. {hint}")
        return cls(model, **settings)
