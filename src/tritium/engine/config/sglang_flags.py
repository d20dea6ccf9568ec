"""What becomes of each flag of SGLang 0.5.14 that is not an option here, and of SGLang's values for those that are.

A flag that only tunes SGLang's internals is ignored. One that changes answers, or asks for something that clients or
operators would miss, is followed or refused. `translation.py` applies these tables, and `as_markdown` prints them for
docs/from-sglang.md.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Flags(NamedTuple):
    """Flags that are treated alike, and why."""

    reason: str
    entries: str  # names, divided by whitespace. `name=a|b` also lists the values that ask for nothing, and so pass.

    def neutral_values(self) -> dict[str, list[str]]:
        """Return each flag's name, with its values that ask for nothing."""
        entries = (entry.partition("=") for entry in self.entries.split())
        return {name: listed.split("|") if equals_sign else [] for name, equals_sign, listed in entries}


class Values(NamedTuple):
    """SGLang's values of one of our options, and why they become our value or are refused."""

    option: str
    theirs: str  # divided by whitespace
    reason: str
    ours: str | None = None  # None leaves the option at its default


# Flags that set one of our options. `translation.py` has a rule for each.
FOLLOWED = {
    "base_gpu_id": "`device=cuda:N`",
    "cuda_graph_backend_decode": "`disable_cuda_graph`, if it is `disabled`",
    "cuda_graph_bs": "`cuda_graph_max_bs`, which is the largest of the sizes",
    "cuda_graph_bs_decode": "`cuda_graph_max_bs`, which is the largest of the sizes",
    "cuda_graph_max_bs_decode": "`cuda_graph_max_bs`",
    "disable_decode_cuda_graph": "`disable_cuda_graph`",
    "enable_deepep_moe": "`ep_size` equal to `tp_size`",
    "enable_dsa_prefill_context_parallel": "`enable_prefill_cp`",
    "enable_ep_moe": "`ep_size` equal to `tp_size`",
    "enable_nsa_prefill_context_parallel": "`enable_prefill_cp`",
    "enable_prefill_context_parallel": "`enable_prefill_cp`",
    "kv_canary": "`enable_kv_canary`, unless it is `none`",
    "moe_a2a_backend": "`ep_size` equal to `tp_size`, unless it is `none`",
    "nccl_init_addr": "`dist_init_addr`",
}

# Options of `tritium serve` that SGLang's `Engine` takes too. Everywhere else they are ignored.
SERVER_ONLY = Flags(
    "only the server has a use for it",
    """
    host port api_key admin_api_key served_model_name max_queued_requests tool_call_parser reasoning_parser
    enable_metrics enable_cache_report log_requests tokenizer_worker_num ssl_keyfile ssl_certfile ssl_keyfile_password
    """,
)

IGNORED = (
    Flags(
        "this is always on",
        """
        enable_multimodal enable_mixed_chunk enable_return_hidden_states enable_return_routed_experts sleep_on_idle
        enable_precise_embedding_interpolation lora_strict_loading no_lora_strict_loading speculative_adaptive
        """,
    ),
    Flags(
        "memory can always be released, and the weights are kept; the routes need enable_weight_updates",
        "enable_memory_saver enable_weights_cpu_backup enable_draft_weights_cpu_backup",
    ),
    Flags(
        "tritium chooses its own kernels",
        """
        prefill_attention_backend decode_attention_backend mm_attention_backend sampling_backend moe_runner_backend
        fp8_gemm_backend fp8_gemm_runner_backend fp4_gemm_backend fp4_gemm_runner_backend
        dsa_prefill_backend dsa_decode_backend dsa_topk_backend nsa_prefill_backend nsa_decode_backend
        mamba_backend linear_attn_backend linear_attn_decode_backend linear_attn_prefill_backend
        lora_backend max_lora_chunk_size lora_use_virtual_experts
        triton_attention_reduce_in_fp32 triton_attention_num_kv_splits triton_attention_split_tile_size
        disable_flashinfer_autotune flashinfer_mla_disable_ragged enable_flashinfer_mla disable_chunked_prefix_cache
        enable_fused_qk_norm_rope enable_fused_moe_sum_all_reduce enforce_shared_experts_fusion
        """,
    ),
    Flags(
        "tritium does not round these values any further",
        """
        mamba_ssm_dtype enable_int8_mamba_checkpoint int8_mamba_ckpt_size enable_quant_communications
        deepep_dispatcher_output_dtype flashinfer_mxfp4_moe_precision enable_deepseek_v4_fp4_indexer
        """,
    ),
    Flags(
        "tritium plans its own graphs and compilation",
        """
        cuda_graph_config cuda_graph_backend_prefill cuda_graph_max_bs_prefill cuda_graph_bs_prefill
        cuda_graph_tc_compiler disable_prefill_cuda_graph disable_cuda_graph_padding enable_cudagraph_gc
        enable_breakable_cuda_graph enable_piecewise_cuda_graph disable_piecewise_cuda_graph
        enforce_piecewise_cuda_graph piecewise_cuda_graph_tokens piecewise_cuda_graph_max_tokens
        piecewise_cuda_graph_compiler torch_compile_max_bs skip_server_warmup warmups
        """,
    ),
    Flags(
        "it tunes SGLang's scheduler",
        """
        max_prefill_tokens prefill_max_requests enable_dynamic_chunking schedule_conservativeness
        num_continuous_decode_steps scheduler_recv_interval batch_notify_size load_balance_method
        prefill_round_robin_balance pp_max_micro_batch_size pp_async_batch_depth
        enable_prefill_delayer prefill_delayer_max_delay_passes prefill_delayer_max_delay_ms
        prefill_delayer_token_usage_low_watermark prefill_delayer_queue_min_ratio
        prefill_delayer_forward_passes_buckets prefill_delayer_wait_seconds_buckets
        lora_eviction_policy lora_drain_wait_threshold enable_lora_overlap_loading pdmux_config_path sm_group_num
        """,
    ),
    Flags(
        "it tunes SGLang's caches",
        """
        radix_cache_backend radix_eviction_policy strip_thinking_cache prefill_only_disable_kv_cache
        swa_full_tokens_ratio disable_hybrid_swa_memory hybrid_kvcache_ratio
        mamba_full_memory_ratio mamba_radix_cache_strategy mamba_scheduler_strategy mamba_track_interval
        hicache_io_backend hicache_mem_layout hicache_storage_prefetch_policy hicache_storage_backend_extra_config
        enable_prefix_mm_cache enable_mm_global_cache keep_mm_feature_on_device
        """,
    ),
    Flags(
        "it tunes SGLang's drafting, which changes no answer",
        """
        speculative_attention_mode speculative_draft_attention_backend speculative_moe_runner_backend
        speculative_moe_a2a_backend speculative_draft_load_format speculative_draft_model_quantization
        speculative_draft_window_size speculative_dflash_draft_window_size speculative_dflash_block_size
        speculative_token_map speculative_use_rejection_sampling speculative_skip_dp_mlp_sync
        speculative_adaptive_config enable_multi_layer_eagle
        speculative_ngram_min_bfs_breadth speculative_ngram_max_bfs_breadth speculative_ngram_match_type
        speculative_ngram_max_trie_depth speculative_ngram_capacity speculative_ngram_external_corpus_path
        speculative_ngram_external_sam_budget speculative_ngram_external_corpus_max_tokens
        """,
    ),
    Flags(
        "tritium's ranks share work and communicate in their own way",
        """
        nccl_port enable_p2p_check pre_warm_nccl enable_nccl_nvls enable_symm_mem enable_mscclpp
        disable_custom_all_reduce enable_aiter_allreduce_fusion enable_flashinfer_allreduce_fusion
        enforce_disable_flashinfer_allreduce_fusion flashinfer_allreduce_fusion_backend
        disable_flashinfer_cutlass_moe_fp4_allgather enable_single_batch_overlap tbo_token_distribution_threshold
        enable_dp_lm_head enable_dp_attention_local_control_broadcast enable_attn_tp_input_scattered
        disable_attn_tp_gather attn_cp_size attention_context_parallel_size cp_strategy prefill_cp_mode
        dsa_prefill_cp_mode nsa_prefill_cp_mode moe_dp_size moe_data_parallel_size moe_dense_tp_size
        deepep_mode deepep_config enable_deepep_waterfill mooncake_ib_device
        ep_num_redundant_experts ep_dispatch_algorithm init_expert_location eplb_algorithm
        eplb_rebalance_layers_per_chunk eplb_min_rebalancing_utilization_threshold
        mm_enable_dp_encoder enable_broadcast_mm_inputs_process numa_node
        """,
    ),
    Flags(
        "tritium hands pages over in its own way, over TCP",
        """
        disaggregation_transfer_backend disaggregation_ib_device disaggregation_decode_enable_radix_cache
        disaggregation_decode_enable_offload_kvcache disaggregation_decode_extra_slots
        disaggregation_decode_polling_interval num_reserved_decode_tokens optimistic_prefill_retries
        """,
    ),
    Flags(
        "it tunes how SGLang loads weights",
        """
        model_loader_extra_config model_config_parser language_only delete_ckpt_after_loading
        weight_loader_disable_mmap weight_loader_prefetch_checkpoints weight_loader_prefetch_num_threads
        weight_loader_drop_cache_after_load
        """,
    ),
    Flags(
        "it tunes SGLang's frontend",
        """
        tokenizer_backend detokenizer_worker_num enable_tokenizer_batch_encode disable_tokenizer_batch_decode
        enable_dynamic_batch_tokenizer dynamic_batch_tokenizer_batch_size dynamic_batch_tokenizer_batch_timeout
        disable_fast_image_processor mm_max_concurrent_calls mm_per_request_timeout file_storage_path gc_threshold
        """,
    ),
    Flags("llguidance compiles every grammar", "grammar_backend disable_outlines_disk_cache"),
    Flags("a request that brings its own code is still refused", "enable_custom_logit_processor"),
    Flags("clients are not asked for certificates, nor are they by SGLang", "ssl_ca_certs"),
    Flags(
        "tritium has its own logs and metrics",
        """
        log_level_http log_requests_level log_requests_format log_requests_target uvicorn_access_log_exclude_prefixes
        show_time_cost enable_request_time_stats_logging gc_warning_threshold_secs soft_watchdog_timeout
        enable_mfu_metrics enable_metrics_for_all_schedulers enable_expert_distribution_metrics extra_metric_labels
        tokenizer_metrics_custom_labels_header tokenizer_metrics_allowed_custom_labels collect_tokens_histogram
        bucket_time_to_first_token bucket_inter_token_latency bucket_e2e_request_latency prompt_tokens_buckets
        generation_tokens_buckets export_metrics_to_file export_metrics_to_file_dir stat_loggers
        load_snapshot_publish_interval enable_forward_pass_metrics forward_pass_metrics_worker_id
        forward_pass_metrics_ipc_name enable_trace trace_modules otlp_traces_endpoint
        """,
    ),
    Flags(
        "it is for debugging SGLang",
        """
        crash_dump_folder custom_sigquit_handler debug_cuda_graph enable_profile_cuda_graph
        enable_layerwise_nvtx_marker enable_torch_compile_debug_mode debug_tensor_dump_output_folder
        debug_tensor_dump_layers debug_tensor_dump_input_file msprobe_dump_config kv_canary_real_data
        kv_canary_sweep_interval expert_distribution_recorder_mode expert_distribution_recorder_buffer_size
        """,
    ),
    Flags(
        "it tunes a feature that tritium lacks",
        """
        grpc_http_sidecar_port asr_max_buffer_seconds asr_max_concurrent_sessions dllm_algorithm_config
        offload_num_in_group offload_prefetch_step offload_mode kt_method kt_cpuinfer kt_threadpool_count
        kt_num_gpu_experts kt_max_deferred_experts_per_token lmcache_config_file hisparse_config
        hierarchical_sparse_attention_extra_config encoder_transfer_backend encoder_bootstrap_port
        enable_adaptive_dispatch_to_encoder engine_info_bootstrap_port modelexpress_config
        remote_instance_weight_loader_backend remote_instance_weight_loader_seed_instance_ip
        remote_instance_weight_loader_seed_instance_service_port remote_instance_weight_loader_send_weights_group_ports
        remote_instance_weight_loader_start_seed_via_transfer_engine
        """,
    ),
)

REFUSED = (
    Flags(
        "a request's defaults come from generation_config.json alone; send the values with each request",
        "sampling_defaults=model preferred_sampling_params",
    ),
    Flags(
        "a schema sets its own whitespace, with x-guidance",
        "constrained_json_whitespace_pattern constrained_json_disable_any_whitespace",
    ),
    Flags("tokens are not filtered while the model reasons", "enable_strict_thinking"),
    Flags("each item is scored on its own, with no delimiters", "enable_mis"),
    Flags("give the template as a Jinja file in chat_template", "hf_chat_template_name"),
    Flags("completions have no template; put its tokens into the prompt", "completion_template"),
    Flags("the tokenizer is the one that transformers chooses", "tokenizer_mode=auto"),
    Flags("each chunk of /generate holds all the output so far", "incremental_streaming_output stream_output"),
    Flags("a client asks for usage with stream_options", "stream_response_default_include_usage"),
    Flags("media are processed as the checkpoint's own files say; edit those", "mm_process_config"),
    Flags("a request's media are limited by its context, not by their number", "limit_mm_data_per_request"),
    Flags("the output layer's weights have the model's dtype", "enable_fp32_lm_head"),
    Flags("no trainer's kernels are matched bit for bit", "rl_on_policy_target"),
    Flags("an adapter's own tensors give its layout", "experts_shared_outer_loras no_experts_shared_outer_loras"),
    Flags("the KV cache's scales are read from the checkpoint", "quantization_param_path"),
    Flags(
        "only quantization=int8, int4 and fp8 quantise at load",
        """
        torchao_config= modelopt_quant modelopt_checkpoint_restore_path modelopt_checkpoint_save_path
        modelopt_export_path quantize_and_serve rl_quant_profile
        """,
    ),
    Flags(
        "weights are not offloaded; quantise them or add ranks", "cpu_offload_gb=0 offload_group_size=-1 kt_weight_path"
    ),
    Flags("the KV cache's lower tiers are those of enable_hierarchical_cache", "enable_lmcache enable_hisparse"),
    Flags("no events of the KV cache are published", "kv_events_config"),
    Flags("set the variable HF_HUB_CACHE to that folder", "download_dir"),
    Flags("download that revision, and give its folder", "speculative_draft_model_revision=main"),
    Flags("files are not checked against checksums", "model_checksum"),
    Flags("give the config's fields in json_model_override_args", "decrypted_config_file decrypted_draft_config_file"),
    Flags("your own code is loaded with plugins", "custom_weight_loader forward_hooks"),
    Flags("start with load_format=dummy, and then update the weights", "checkpoint_engine_wait_weights_before_ready"),
    Flags("choose the GPUs with the variable CUDA_VISIBLE_DEVICES", "gpu_id_step=1"),
    Flags("ranks are started by nnodes or torchrun", "use_ray"),
    Flags(
        "an engine stops if it loses a rank", "elastic_ep_backend=none enable_elastic_expert_backup elastic_ep_rejoin"
    ),
    Flags("encoders run in the model's own engine", "encoder_only encoder_urls encoder_register_urls"),
    Flags("diffusion models are not supported", "dllm_algorithm model_type=auto|llm"),
    Flags("the server speaks HTTP/1.1 only", "grpc_mode enable_http2"),
    Flags("routes have no prefix; have the proxy remove it", "fastapi_root_path="),
    Flags("the certificate is read once; restart the server to renew it", "enable_ssl_refresh"),
    Flags("there are no sessions; the prefix cache serves later turns", "enable_streaming_session"),
    Flags("the server runs no tools itself", "tool_server"),
)

MAPPED_VALUES = (
    Values(
        "attention_backend",
        """
        fa3 fa4 flashmla cutlass_mla cutedsl_mla tokenspeed_mla trtllm_mla trtllm_mha dsa nsa dsv4 compressed
        flex_attention aiter wave intel_amx intel_xpu ascend
        """,
        "tritium chooses its own kernels",
        ours="auto",
    ),
    Values("attention_backend", "torch_native", "that is its name here", ours="torch"),
    Values("model_impl", "sglang", "that is its name here", ours="native"),
    Values("quantization", "awq_marlin", "tritium chooses its own kernels", ours="awq"),
    Values("quantization", "gptq_marlin marlin", "tritium chooses its own kernels", ours="gptq"),
    Values("quantization", "petit_nvfp4", "tritium chooses its own kernels", ours="modelopt_fp4"),
    Values("quantization", "w8a8_fp8", "activation_dtype gives the activations' type", ours="fp8"),
    Values("quantization", "w8a8_int8", "activation_dtype gives the activations' type", ours="int8"),
    Values("quantization", "moe_wna16 unquant", "the checkpoint's config gives the method"),
    Values("kv_cache_dtype", "bf16 bfloat16", "a cache that is not FP8 has the model's dtype", ours="auto"),
    Values("load_format", "fastsafetensors layered runai_streamer", "tritium has one reader", ours="safetensors"),
    Values("schedule_policy", "dfs-weight", "it too puts cached prefixes first", ours="lpm"),
    Values("schedule_policy", "random lof routing-key", "the order of requests changes no answer", ours="fcfs"),
    Values("reasoning_parser", "nano_v3", "that is its newer name", ours="nemotron_3"),
    Values("disaggregation_mode", "null", "that is the default"),
    Values("hicache_size", "0", "hicache_ratio then gives the size"),
)

REFUSED_VALUES = (
    Values("attention_backend", "dual_chunk_flash_attn", "dual chunk attention is not implemented"),
    Values("kv_cache_dtype", "fp8_e5m2 fp4_e2m1", "the only quantised cache is fp8_e4m3"),
    Values(
        "quantization",
        """
        bitsandbytes gguf qoq w4afp8 auto-round modelslim nvfp4_online quark quark_int4fp8_moe quark_mxfp4 mlx_q4 mlx_q8
        """,
        "that method is not supported; take the unquantised model with quantization=int8, int4 or fp8",
    ),
    Values(
        "load_format",
        "pt npcache sharded_state gguf bitsandbytes mistral flash_rl remote remote_instance private",
        "weights are read from safetensors in transformers' layout",
    ),
    Values("speculative_algorithm", "dflash frozen_kv_mtp", "that kind of drafter is not implemented"),
    Values("schedule_policy", "priority", "priorities are switched on by enable_priority_scheduling"),
    Values(
        "hicache_storage_backend",
        "mooncake hf3fs nixl aibrix eic simm dynamic",
        "storage is a folder or Redis, which hicache_storage_url names",
    ),
    Values(
        "chat_template",
        """
        chatml chatml-llava deepseek-ocr deepseek-vl2 devstral gemma-it gme-qwen2-vl internlm2-chat internvl-2-5
        janus-pro kimi-vl llama-2 llama-4 llama_3_vision llava_llama_3 minicpmo minicpmv mistral moss-vl paddle-ocr
        phi-4-mm points-v15-chat qwen2-audio qwen2-vl vicuna_v1.1 whisper
        """,
        "SGLang's named templates are not built in; leave it out for the checkpoint's own, or give a Jinja file's path",
    ),
)


def as_markdown() -> list[str]:
    """Return these tables as docs/from-sglang.md shows them."""
    followed = [(_flag(name), result) for name, result in FOLLOWED.items()]
    mapped = [
        (_flag(row.option), _value_list(row), f"`{row.ours}`" if row.ours else "Not set", row.reason)
        for row in MAPPED_VALUES
    ]
    refused_values = [(_flag(row.option), _value_list(row), row.reason) for row in REFUSED_VALUES]
    return [
        _table(("Flag", "Sets"), followed),
        _table(("Flag", "SGLang's values", "Become", "Because"), mapped),
        _table(("Flag", "Refused values", "Because"), refused_values),
        _table(("Refused flags", "Because"), [(_flag_list(row), row.reason) for row in REFUSED]),
        _table(("Ignored because", "Flags"), [(row.reason, _flag_list(row)) for row in IGNORED]),
    ]


def _flag(name: str) -> str:
    return f"`--{name.replace('_', '-')}`"


def _flag_list(flags: Flags) -> str:
    items = []
    for name, neutral_values in flags.neutral_values().items():
        exceptions = " or ".join(f"`{value}`" for value in neutral_values if value)
        items.append(f"{_flag(name)} (unless {exceptions})" if exceptions else _flag(name))
    return ", ".join(items)


def _value_list(row: Values) -> str:
    return ", ".join(f"`{value}`" for value in row.theirs.split())


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
