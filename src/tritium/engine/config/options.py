"""Engine options. One definition gives the keyword, the flag, the key in a YAML file and the row in the docs."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from tritium.engine.config.option_fields import option
from tritium.errors import InputError
from tritium.logs import LOG_LEVELS

_WRITE_POLICIES = "write_through", "write_through_selective", "write_back"
_ALGORITHMS = "NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN"
MAX_RANKS = 1024
MIN_STATES = 4
MAX_LORA_RANK = 1024
MAX_PRIORITY = 2**63 - 1


@dataclass(frozen=True)
class Options:
    """All options of an engine. `validation.parse_options` makes one from keyword arguments."""

    model_path: str = option("", "A Hugging Face hub name or a folder.", aliases=("model",))
    revision: str | None = option(None, "The hub branch, tag or commit.")
    tokenizer_path: str | None = option(
        None, "A hub name or folder with the tokenizer and its chat template; by default model_path."
    )
    weight_version: str = option(
        "default", "A label for the weights, which every result has until an update sets another."
    )
    dtype: str = option(
        "auto",
        "The type of weights and activations. auto is the checkpoint's, but float32 on a CPU without fast bfloat16.",
        choices=("auto", "float32", "float16", "bfloat16"),
    )
    quantization: str | None = option(None, "Quantise the weights at load. A quantised checkpoint needs no option.")
    activation_dtype: str = option(
        "auto",
        "The type of quantised weights' inputs. auto is fp8 for FP8 weights from sm_89 on, and int8 for integer "
        "weights on a CPU; model is `dtype`.",
        choices=("auto", "model", "fp8", "int8"),
    )
    kv_cache_dtype: str = option(
        "auto",
        "The type of the KV cache. auto is `dtype`; fp8 keeps keys and values in 8 bits.",
        choices=("auto", "fp8"),
    )
    device: str = option("auto", "cpu, cuda or cuda:N. auto takes the GPU if there is one.")
    load_format: str = option(
        "auto",
        "How weights are loaded. dummy makes random ones from the config alone.",
        choices=("auto", "safetensors", "dummy"),
    )
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids go in and come out.")
    trust_remote_code: bool = option(False, "Let the checkpoint run its own code, for a tokenizer or a model.")
    model_impl: str = option(
        "auto",
        "Whose model code runs. auto is a native file or plugin, else transformers' code.",
        choices=("auto", "native", "transformers"),
    )
    is_embedding: bool = option(False, "Load a language model without its head, only to compute embeddings.")
    context_length: int | None = option(
        None, "The most tokens in a request, prompt and output together. Default: the model's, up to 2**20.", low=2
    )
    allow_auto_truncate: bool = option(False, "Cut the end off a long prompt instead of refusing it.")
    random_seed: int | None = option(None, "Seeds dummy weights and requests that bring no seed.", low=0, high=2**63)
    plugins: tuple[str, ...] = option((), "Python files or modules to import first.", aliases=("plugin",))
    stream_interval: int = option(1, "The fewest tokens in a stream's chunks between its first and last.", low=1)
    chat_template: str | None = option(None, "A Jinja file that replaces the checkpoint's chat template.")
    json_model_override_args: str = option("{}", "A JSON object of fields that replace those of config.json.")
    log_level: str | None = option(
        None,
        "The least severe messages that are logged. By default info in `serve`, and Python's own setting elsewhere.",
        choices=LOG_LEVELS,
    )
    decode_log_interval: int = option(40, "Steps between two log lines of throughput, queue and cache hits.", low=1)

    kernel_backend: str = option(
        "auto",
        "Which kernels run. auto is Triton on a GPU and C++ on a CPU. triton on a CPU runs the interpreter.",
        choices=("auto", "triton", "torch"),
    )
    attention_backend: str = option(
        "auto",
        "Which attention kernels run. auto follows kernel_backend.",
        choices=("auto", "triton", "flashinfer", "torch"),
    )
    tuning_dir: str | None = option(None, "A folder of tuning tables, which win over the shipped ones.")
    enable_torch_compile: bool | None = option(
        None,
        "Fuse the torch code in a plugin's or transformers' layers with torch.compile at start. By default it is on "
        "for a model that runs through transformers on a GPU; `--no-enable-torch-compile` turns it off.",
    )
    enable_deterministic_inference: bool = option(False, "Make logprobs independent of batch, chunks and prefix hits.")
    logprobs_mode: str = option(
        "auto",
        "processed output logprobs come after bias, penalties, a grammar's mask and temperature; raw ones before. "
        "auto is processed, as in SGLang, but raw on OpenAI's routes.",
        choices=("auto", "raw", "processed"),
    )
    disable_shared_experts_fusion: bool = option(
        False, "Run shared experts as a separate MLP, not with the routed experts."
    )
    disable_cuda_graph: bool = option(False, "Launch every step eagerly.")
    cuda_graph_max_bs: int | None = option(None, "The largest decode batch with a graph; by default all.", low=1)

    page_size: int = option(16, "Tokens in a cache page.", low=1, high=4096)
    max_total_tokens: int | None = option(
        None, "Tokens in the KV pool. By default what fits on a GPU, and up to 2 GiB on a CPU.", low=2, high=2**30
    )
    max_mamba_cache_size: int | None = option(
        None,
        "Recurrent states in the pool. By default four for each running request, in at most half the pool's memory.",
        low=MIN_STATES,
        high=2**20,
    )
    mem_fraction_static: float | None = option(None, "The share of the device's memory for weights and the KV pool.")
    max_running_requests: int = option(256, "Requests that run at once; others wait.", low=1, high=8192)
    chunked_prefill_size: int | None = option(
        None, "Prompt tokens in a step: 8192 on a GPU, 1024 on a CPU. -1 is the whole context.", low=-1, high=2**20
    )
    encoder_cache_size: int = option(512, "MiB of media features that stay on the device.", low=1, high=2**20)
    disable_radix_cache: bool = option(False, "Never reuse a prefix.")
    disable_overlap_schedule: bool = option(False, "Wait for each step before planning the next.")
    enable_return_indexer_topk: bool = option(False, "Allow return_indexer_topk even if its buffer takes over 256 MiB.")
    enable_kv_canary: bool = option(
        False, "Check every KV cache slot that a step reads. It is slow, and for debugging."
    )

    schedule_policy: str = option(
        "fcfs",
        "Which waiting request starts first: the oldest, or that with the longest cached prefix.",
        choices=("fcfs", "lpm"),
    )
    enable_priority_scheduling: bool = option(False, "Start the requests with the highest `priority` first.")
    schedule_low_priority_values_first: bool = option(False, "Treat a lower `priority` as the more urgent.")
    default_priority_value: int | None = option(
        None, "The priority of a request that has none. By default it goes last.", low=-MAX_PRIORITY, high=MAX_PRIORITY
    )
    priority_scheduling_preemption_threshold: int = option(
        10, "A request preempts running ones if their priorities differ by more than this.", low=0, high=MAX_PRIORITY
    )
    disable_priority_preemption: bool = option(False, "Never stop a running request to start a more urgent one.")
    abort_on_priority_when_disabled: bool = option(
        False, "Without enable_priority_scheduling, refuse a `priority` instead of ignoring it."
    )

    enable_hierarchical_cache: bool = option(False, "Keep evicted prefixes in host memory, and in storage if given.")
    hicache_ratio: float | None = option(
        None, "The size of the host's KV pool as a multiple of the device's; by default 2.", high=1024
    )
    hicache_size: float | None = option(None, "The size of the host's KV pool in GB, instead of a ratio.", high=2**20)
    hicache_write_policy: str = option(
        "write_through", "When a page is copied to the lower cache tiers.", choices=_WRITE_POLICIES
    )
    hicache_storage_backend: str | None = option(
        None, "The kind of storage; by default it follows from hicache_storage_url.", choices=("file", "redis")
    )
    hicache_storage_url: str | None = option(None, "Where pages are stored: a folder, or a Redis URL.")
    hicache_storage_size: float = option(20.0, "The most GB that storage holds.", high=2**20)
    hicache_prefetch_threshold: int = option(256, "The fewest tokens worth reading from storage.", low=0)
    hicache_prefetch_timeout: float = option(2.0, "Seconds to wait for storage, for each 4,096 tokens.", high=3600)

    disaggregation_mode: str | None = option(
        None, "This engine's role in prefill/decode disaggregation.", choices=("prefill", "decode")
    )
    disaggregation_bootstrap_host: str | None = option(
        None, "Where a prefill engine listens for decode engines: by default the server's host, or loopback."
    )
    disaggregation_bootstrap_port: int = option(
        8998, "The port on which a prefill engine listens. 0 takes a free one.", low=0, high=65535
    )
    disaggregation_timeout: float = option(
        30.0, "Seconds that a prefill or decode peer may be absent or silent.", high=86400
    )

    speculative_algorithm: str | None = option(None, "The method of speculative decoding.", choices=_ALGORITHMS)
    speculative_draft_model_path: str | None = option(
        None, "The drafter's hub name or folder.", aliases=("speculative_draft_model",)
    )
    speculative_num_steps: int | None = option(
        None, "The greatest depth of a draft, in tokens: by default 8 for NGRAM, else 4.", low=1, high=32
    )
    speculative_eagle_topk: int = option(
        1, "Branches at each level of a draft. 1 drafts a chain, more a tree.", low=1, high=16
    )
    speculative_num_draft_tokens: int | None = option(
        None, "Tokens verified at once, the last known one included.", low=2, high=256
    )
    speculative_accept_threshold_single: float = option(
        1.0, "Accept any draft token that the target finds this probable. Lossy below 1."
    )
    speculative_accept_threshold_acc: float = option(
        1.0, "Divide the draft tokens' probability by this before accepting. Lossy below 1."
    )

    lora_paths: tuple[str, ...] = option((), "LoRA adapters to load at start, each as name=folder.")
    enable_lora: bool = option(False, "Keep slots for adapters that are loaded later. lora_paths implies it.")
    max_loras_per_batch: int = option(8, "Adapters on the device at once; requests for others wait.", low=1, high=256)
    max_lora_rank: int | None = option(
        None,
        "The largest LoRA rank that an adapter may have; by default that of lora_paths.",
        low=1,
        high=MAX_LORA_RANK,
    )
    lora_target_modules: tuple[str, ...] = option(
        (),
        "The modules to adapt, such as q_proj, all or experts. By default those of lora_paths, else all.",
    )
    max_loaded_loras: int | None = option(None, "Adapters that may be loaded at once; by default any number.", low=1)

    tp_size: int = option(
        1,
        "Tensor parallelism: the ranks that split each layer.",
        low=1,
        high=MAX_RANKS,
        aliases=("tp", "tensor_parallel_size"),
    )
    pp_size: int = option(
        1,
        "Pipeline parallelism: the stages that split the layers.",
        low=1,
        high=MAX_RANKS,
        aliases=("pp", "pipeline_parallel_size"),
    )
    dp_size: int = option(
        1,
        "Data parallelism: the replicas or, with enable_dp_attention, the attention groups.",
        low=1,
        high=MAX_RANKS,
        aliases=("dp", "data_parallel_size"),
    )
    ep_size: int = option(
        1,
        "Expert parallelism: the blocks of experts that are spread over tp_size's ranks.",
        low=1,
        high=MAX_RANKS,
        aliases=("ep", "expert_parallel_size"),
    )
    enable_dp_attention: bool = option(
        False, "Split tp_size's ranks into dp_size attention groups, each with requests of its own."
    )
    enable_eplb: bool = option(False, "Move experts between ranks by their load.")
    eplb_rebalance_num_iterations: int = option(1000, "Steps between two rebalancings of the experts.", low=1)
    enable_two_batch_overlap: bool = option(
        False, "Run long steps as two micro-batches: one communicates while the other computes."
    )
    enable_torch_symm_mem: bool = option(
        False, "Run small all-reduces through torch's symmetric memory instead of NCCL."
    )
    enable_prefill_cp: bool = option(False, "In sparse attention, split a step's tokens over ranks instead of heads.")
    enable_pdmux: bool = option(False, "Run a long prefill a few layers at a time, between decode steps.")
    nnodes: int = option(1, "The number of machines. Each runs the same number of ranks.", low=1, high=MAX_RANKS)
    node_rank: int = option(0, "This machine's number. Requests go to machine 0.", low=0, high=MAX_RANKS)
    dist_init_addr: str | None = option(None, "HOST:PORT on machine 0, where ranks join. By default loopback.")
    dist_timeout: float = option(600.0, "Seconds that ranks have to join, and a trainer to send a tensor.", high=86400)
    watchdog_timeout: float | None = option(
        None, "Seconds that ranks have for a step: 30 on GPUs, 300 on CPUs.", high=86400
    )

    @property
    def has_lora(self) -> bool:
        """Whether the engine keeps slots for LoRA adapters."""
        return self.enable_lora or bool(self.lora_paths)

    def adapter_paths(self) -> dict[str, str]:
        """Return the folders of `lora_paths` by name. A folder that is given without a name is its own name."""
        paths: dict[str, str] = {}
        for entry in self.lora_paths:
            name, equals_sign, path = entry.partition("=")
            if name in paths:
                raise InputError(f"lora_paths needs name=folder, once for each name; got {name!r} twice")
            if not name or (equals_sign and not path):
                raise InputError(f"lora_paths needs name=folder, once for each name; got {entry!r}")
            paths[name] = path or name
        return paths

    def overrides(self) -> dict[str, Any]:
        """Return `json_model_override_args`, parsed."""
        try:
            parsed = json.loads(self.json_model_override_args)
        except (ValueError, RecursionError) as error:
            raise InputError(f"json_model_override_args is not JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise InputError(f"json_model_override_args must be a JSON object, got {brief(parsed)}")
        return parsed


def without_password(url: str) -> str:
    """Return a storage URL with its credentials replaced by stars."""
    url = re.sub(r"(?<=://).*@", "***@", url)
    return re.sub(r"(?<=password=)[^&]*", "***", url)


def redacted(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options without passwords, for a report or a response."""
    public = dict(options)
    if public.get("hicache_storage_url"):
        public["hicache_storage_url"] = without_password(public["hicache_storage_url"])
    return public
