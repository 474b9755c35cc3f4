"""Every flag of vLLM 0.35's `vllm serve`, and some that it lately removed, with what vattn does about each.

The same table serves the command line, the keywords of `LLM` and the arguments under Ray Serve; `vllm_settings.py`
applies it. To support a flag, declare its setting in `config.py`, and move its name to `_works` here.

A flag is written as its name, followed by what it takes:

    name        nothing: it is a switch
    name=       one value
    name=a|b    one value; in a refused flag, a and b ask for nothing that vattn lacks, and so are only ignored
    name...     one or more values
    name?       one value or none
"""

import re
from enum import Enum
from typing import NamedTuple


class Support(Enum):
    WORKS = "works"
    IGNORED = "ignored"  # It only tunes vLLM's internals, or names what is always on. The user gets a notice.
    REFUSED = "refused"  # It asks for something that vattn lacks.


class Arity(Enum):
    SWITCH = ""
    ONE = "="
    SEVERAL = "..."
    OPTIONAL = "?"


class Flag(NamedTuple):
    name: str  # with underscores, as a keyword has it
    arity: Arity
    support: Support
    reason: str  # why it is ignored or refused, for the user
    harmless: tuple[str, ...]


def _flags(support: Support, reason: str, notations: str) -> list[Flag]:
    flags = []
    for notation in notations.split():
        name, mark, harmless = re.split(r"(=|\.\.\.|\?|$)", notation, maxsplit=1)
        values = tuple(harmless.split("|")) if harmless else ()
        flags.append(Flag(name.replace("-", "_"), Arity(mark), support, reason, values))
    return flags


def _works(notations: str) -> list[Flag]:
    return _flags(Support.WORKS, "", notations)


def _ignored(reason: str, notations: str) -> list[Flag]:
    return _flags(Support.IGNORED, reason, notations)


def _refused(reason: str, notations: str) -> list[Flag]:
    return _flags(Support.REFUSED, reason, notations)


TUNES_VLLM = "only for vLLM's internals"

TABLE = [
    *_works("""
        model= config= revision= tokenizer= skip-tokenizer-init chat-template= trust-remote-code load-format= dtype=
        quantization= seed= hf-overrides= generation-config= override-generation-config= tool-call-parser=
        reasoning-parser= default-chat-template-kwargs= max-model-len= max-num-seqs= max-num-batched-tokens=
        max-logprobs= kv-cache-dtype= kv-cache-memory-bytes= gpu-memory-utilization= device-memory-utilization=
        enable-prefix-caching kv-offloading-size= attention-backend= enforce-eager tensor-parallel-size=
        distributed-executor-backend= host= port= grpc-port= api-key... served-model-name... ssl-keyfile= ssl-certfile=
        root-path= allowed-origins= allowed-methods= allowed-headers= allow-credentials shutdown-timeout=
        uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= data-parallel-size=
        runner= convert= pooler-config= language-model-only limit-mm-per-prompt= mm-processor-kwargs=
        allowed-local-media-path= allowed-media-domains... logprobs-mode= enable-lora lora-modules... max-loras=
        max-lora-rank= max-cpu-loras= weight-transfer-config=
    """),
    # vLLM has removed these.
    *_works("device= rope-scaling= rope-theta="),
    *_ignored(
        TUNES_VLLM,
        """
        swap-space= max-seq-len-to-capture= num-scheduler-steps= multi-step-stream-outputs use-v2-block-manager
        num-lookahead-slots= scheduler-delay-factor= preemption-mode= disable-async-output-proc cuda-graph-sizes...
        disable-frontend-multiprocessing guided-decoding-backend= guided-decoding-disable-fallback disable-cascade-attn
        tokenizer-pool-size= disable-mm-preprocessor-cache max-num-partial-prefills= max-long-partial-prefills=
        calculate-kv-scales enable-reasoning mamba-cache-mode= override-attention-dtype=
        """,
    ),
    *_refused("use --runner, --convert and --pooler-config", "task=auto|generate override-pooler-config="),
    *_refused("give it in --speculative-config", "speculative-model= num-speculative-tokens="),
    # The rest are in vLLM 0.35.
    *_ignored(
        "always on in vattn",
        """
        enable-auto-tool-choice enable-chunked-prefill async-scheduling enable-prompt-tokens-details enable-sleep-mode
        enable-extensible-kv-cache scheduling-policy= exclude-tools-when-tool-choice-none
        """,
    ),
    *_ignored(
        TUNES_VLLM,
        """
        compilation-config= optimization-level= performance-mode= cudagraph-capture-sizes... max-cudagraph-capture-size=
        kernel-config= attention-config= additional-config= structured-outputs-config= ir-op-priority= monokernel
        moe-backend= linear-backend= sparse-indexer-topk-backend= gdn-prefill-backend= kda-prefill-backend=
        kda-decode-backend= enable-flashinfer-autotune use-fp64-gumbel allow-deprecated-quantization engram-config=

        block-size= num-gpu-blocks-override= prefix-caching-hash-algo= prefix-cache-retention-interval=
        prefix-match-unit= kv-sharing-fast-prefill swa-bounded-replay disable-hybrid-kv-cache-manager
        mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-dtype= mamba-ssm-cache-dtype=
        mamba-block-size= mamba-cache-philox-rounds= enable-mamba-cache-stochastic-rounding
        enable-mamba-shared-prefix-checkpoint use-replayssm replayssm-buffer-len=

        max-num-scheduled-tokens= max-num-active-seqs= long-prefill-token-threshold= stream-interval= watermark=
        long-prefill-token-threshold-adaptive scheduler-reserve-full-isl prefill-schedule-interval=
        cache-aware-admission-window= cache-aware-admission-threshold= async-scheduling-depth=

        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        shuffle-safetensors-files model-loader-extra-config= ignore-patterns... pt-load-map-location=
        max-parallel-loading-workers= sleep-mode-backend= sleep-mode-offload-cudagraph enable-cumem-allocator
        sleep-preserve-parameter-names... enable-nccl-comm-suspend

        distributed-timeout-seconds= cpu-distributed-timeout-seconds= numa-bind
        numa-bind-nodes... numa-bind-cpus... enable-batch-sharded-sampling enable-hc-sp enable-shm-tensor-arena
        enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= watchdog-config=

        api-server-count= renderer-num-workers= h11-max-incomplete-event-size= h11-max-header-count=
        fail-on-environ-validation disable-fastapi-docs enable-offline-docs
        """,
    ),
    *_ignored(
        "only for vLLM's logs and metrics",
        """
        log-level= logging-config= disable-log-stats aggregate-engine-logging max-log-len= enable-log-deltas
        log-error-stack use-tqdm-on-load enable-logging-iteration-details jit-monitor-mode= jit-monitor-verbose
        show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= cudagraph-metrics enable-mfu-metrics
        custom-histogram-buckets=
        """,
    ),
    *_ignored(
        "replicas run where all workers do, and need no coordinator",
        """
        data-parallel-address= data-parallel-rpc-port= data-parallel-backend= data-parallel-supervisor-port=
        data-parallel-coordinator-startup-timeout-seconds= dp-sync-interval= dp-supervisor-probe-interval-s=
        dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= disable-nccl-for-dp-synchronization
        """,
    ),
    *_ignored(
        TUNES_VLLM,
        """
        media-io-kwargs= mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device=
        mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-tp-mode=
        mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
        mm-encoder-fp8-scale-save-margin= mm-tensor-ipc= mm-ipc-gpu-memory-gb= mm-device-do-normalize skip-mm-profiling
        interleave-mm-strings video-pruning-rate= video-pruning-method= disable-chunked-mm-input encoder-cache-size=
        trust-request-mm-kwargs enable-flash-late-interaction
        """,
    ),
    # Each of these tunes a feature that another flag turns on, and that other flag is refused.
    *_ignored(
        "only for a feature that is off",
        """
        master-addr= master-port= pp-microbatch-min-tokens= dcp-comm-backend= dcp-q-replicate
        dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= all2all-backend= eplb-config=
        enable-ep-weight-filter expert-placement-strategy= elastic-ep-max-dp-size= fault-tolerance-config=

        offload-backend= cpu-offload-params... offload-params... offload-num-in-group= offload-prefetch-step=
        max-num-inflight-kv-loads= max-async-kv-loads-per-step= collect-detailed-traces... fingerprint-value=
        per-request-spec-decode-metrics= cohere-is-reasoning-model cohere-format=
        """,
    ),
    *_refused(
        "one command starts, balances and recovers all replicas of --data-parallel-size, on other nodes through Ray",
        """
        data-parallel-size-local=1 data-parallel-rank= data-parallel-start-rank=
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb enable-fault-tolerance
        """,
    ),
    *_works("pipeline-parallel-size= enable-expert-parallel disable-custom-all-reduce"),
    *_refused("experts stay on the ranks that they start on", "enable-eplb enable-elastic-ep"),
    *_refused("vattn has no context parallelism", "decode-context-parallel-size=1 prefill-context-parallel-size=1"),
    *_refused("vattn reaches other nodes only through Ray", "nnodes=1 node-rank= headless"),
    *_works("speculative-config="),
    *_refused("give it in --speculative-config", "spec-method= spec-model= spec-tokens="),
    *_ignored(
        "vattn applies all of an adapter in the model's dtype, or refuses it",
        """
        max-expert-lora-rank= max-lora-cls-labels= lora-dtype= lora-split-k-reduction= fully-sharded-loras
        specialize-active-lora enable-tower-connector-lora enable-lora-embedding-modules enable-mixed-moe-lora-format
        enable-moe-shared-loras
        """,
    ),
    *_refused("vattn applies all of the adapter that a request names", "lora-target-modules... default-mm-loras="),
    *_refused(
        "vattn takes only text, token ids and images as input",
        "enable-mm-embeds mm-encoder-only mm-tensor-refs-config= enable-prompt-embeds",
    ),
    *_refused("vattn runs no diffusion models", "diffusion-config="),
    *_refused(
        "vattn has no KV connectors; to prefill apart from decode, give the Ray Serve application num_prefill_replicas",
        "kv-transfer-config=",
    ),
    *_refused(
        "vattn does not send its cache or its weights to other processes",
        """
        kv-events-config= kv-offloading-backend=native ec-transfer-config= ec-events-config=
        ec-manager-config= checkpoint-prepare-on-startup
        """,
    ),
    *_refused("vattn keeps all weights on the device", "cpu-offload-gb= offload-group-size="),
    *_refused(
        "vattn quantises all layers alike; see --quantization and --kv-cache-dtype",
        "quantization-config= kv-cache-dtype-skip-layers...",
    ),
    *_refused("vattn reads only transformers' file formats", "tokenizer-mode=auto|hf|slow config-format=auto|hf"),
    *_refused(
        "vattn reads a model's files from one revision; see --revision, --tokenizer and --hf-overrides",
        "hf-config-path= code-revision= tokenizer-revision=",
    ),
    *_refused("set $HF_TOKEN instead", "hf-token?true"),
    *_refused("set $HF_HUB_CACHE instead", "download-dir="),
    *_refused("set $CUDA_VISIBLE_DEVICES instead", "device-ids="),
    *_refused("vattn always follows the model's sliding windows", "disable-sliding-window"),
    *_refused(
        "vattn does not load vLLM's plugins",
        """
        model-impl=auto|vllm|transformers model-class-overrides= worker-cls=auto worker-extension-cls= scheduler-cls=
        logits-processors... io-processor-plugin= tool-parser-plugin= reasoning-parser-plugin= middleware=
        """,
    ),
    *_refused(
        "vattn's sampler does not have this",
        """
        masked-token-ids... watermark-config= enable-trace-replay return-sampling-mask
        enable-return-routed-experts aux-output-config= reasoning-config=
        """,
    ),
    *_refused(
        "vattn's API does not have this",
        """
        chat-template-content-format=auto|string trust-request-chat-template response-role=assistant
        reasoning-effort-map= anthropic-disabled-thinking-effort=auto
        tool-strict-level=auto tool-server= return-tokens-as-token-ids enable-force-include-usage
        enable-per-request-metrics enable-server-load-tracking enable-tokenizer-info-endpoint enable-request-id-headers
        sse-keep-alive-interval= fingerprint-mode=none tokens-only enable-scale-out
        """,
    ),
    *_refused(
        "vattn has limits of its own; see --max-waiting-requests and --max-body-size",
        "max-num-queued-reqs= max-num-queued-tokens= max-tokenize-tokens=",
    ),
    *_refused("vattn always serves a gRPC service of its own; see --grpc-port", "grpc"),
    *_refused("vattn listens only on TCP ports", "uds="),
    *_refused(
        "vattn's TLS has only --ssl-keyfile and --ssl-certfile; put a proxy in front for more",
        "ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh",
    ),
    *_refused("vattn logs no prompts and no outputs", "enable-log-requests enable-log-outputs"),
    *_refused(
        "vattn has no tracing and no built-in profiler",
        "otlp-traces-endpoint= profiler-config= enable-layerwise-nvtx-tracing ray-workers-use-nsight",
    ),
]
FLAGS = {flag.name: flag for flag in TABLE}

# These flags work, but the listed values only choose among vLLM's internals or say what vattn detects by itself.
IGNORED_VALUES = {
    "load_format": "hf fastsafetensors instanttensor runai_streamer",
    "kv_cache_dtype": "float16 bfloat16",
    "quantization": "none compressed-tensors moe_wna16",
    "attention_backend": """
        flash_attn flash_attn_diffkv flash_attn_mla flash_attn_mla_sparse flash_attn_mla_sparse_fa4 flashinfer
        flashinfer_ts flashinfer_mla flashinfer_mla_sparse flashinfer_mla_sparse_sm90 flashinfer_mla_sparse_sm120
        flashinfer_mla_sparse_dsv4 flashinfer_mla_sparse_dsv41 flashmla flashmla_sparse flashmla_sparse_dsv4
        flashmla_sparse_dsv41 flashmla_mega_attn_dsv41 triton_attn triton_attn_diffkv triton_flash_attn
        triton_flashinfer triton_mla triton_msa cutlass_mla cutlass_msa tokenspeed_mla torch_sdpa flex_attention
        rocm_attn rocm_segmented_attn rocm_rdna_attn rocm_octave rocm_aiter_fa rocm_aiter_mla rocm_aiter_mla_sparse
        rocm_aiter_triton_mla rocm_aiter_unified_attn rocm_flashmla_sparse_dsv4 rocm_flashmla_sparse_dsv41
        xpu_mla_sparse cpu_attn cpu_mla amx_mla b12x hpc_attn minimax_m3_sparse step5_dsa nemotron_shortcut_sdsa
        kimi_k3_kv_balanced_mla turboquant ultraquant no_attention xformers
    """,
}

# vLLM's other values of --quantization that mean one of vattn's. Most choose among its kernels for a format.
QUANTIZATION_ALIASES = {
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mixed"), "modelopt"),
    "gpt_oss_mxfp4": "mxfp4",
}

# vLLM's name for a setting, where vattn's is another.
RENAMED = {"kv_cache_memory_bytes": "kv_cache_memory", "device_memory_utilization": "gpu_memory_utilization"}

SHORT_SPELLINGS = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-sc": "speculative_config",
    "-asc": "api_server_count",
    "-O": "optimization_level",
}
