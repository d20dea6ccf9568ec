"""Reads the H100 times that NVIDIA publishes in the package `aiconfigurator-core` 0.12.0."""

import statistics
from pathlib import Path
from typing import Any

from tritium.perf.explain.validation import split
from tritium.perf.explain.validation.split import Attention, Case, DeltaRule, Experts, Matmul

_DATA_FOLDER = "aiconfigurator_core/systems/data/h100_sxm"
_TABLES = {
    split.SGLANG_EXPERTS: "moe/sglang/0.5.14/moe_perf.parquet",
    split.VLLM_EXPERTS: "moe/vllm/0.24.0/moe_perf.parquet",
    split.PREFILL: "attention/sglang/0.5.14/context_attention_perf.parquet",
    split.DECODE: "attention/sglang/0.5.14/generation_attention_perf.parquet",
    split.DELTA_RULE: "linear_attention/sglang/0.5.14/gdn_perf.parquet",
    split.CUBLAS: "gemm/sglang/0.5.14/gemm_perf.parquet",
}
_VLLM_KERNELS = {
    "bfloat16": "vllm_unquantizedfusedmoe_triton_tritonexperts",
    "fp8_block": "vllm_fp8moe_triton_tritonexperts",
}


def read_measurements(package: Path, cases: list[Case]) -> dict[Case, float]:
    """Return the measured microseconds of each case that has a row. Several rows of one case give their median."""
    import pyarrow.parquet

    sources = {case.source for case in cases}
    tables = {source: pyarrow.parquet.read_table(package / _DATA_FOLDER / _TABLES[source]) for source in sources}
    columns = {
        source: {name: table[name].to_numpy() for name in table.column_names} for source, table in tables.items()
    }
    measured_us = {}
    for case in cases:
        rows = columns[case.source]
        wanted = sorted(_column_values(case).items(), key=lambda pair: isinstance(pair[1], str))  # numbers are quicker
        matches = (rows["latency"] > 0).nonzero()[0]
        for name, value in wanted:
            matches = matches[rows[name][matches] == value]
        if len(matches):
            measured_us[case] = 1000 * float(statistics.median(rows["latency"][matches]))
    return measured_us


def _column_values(case: Case) -> dict[str, Any]:
    """Return the values that a case's rows have in NVIDIA's columns."""
    match case.shape:
        case Experts() as layer:
            is_vllm = case.source == split.VLLM_EXPERTS
            return {
                "kernel_source": _VLLM_KERNELS[layer.dtype] if is_vllm else "sglang_fused_moe_triton",
                "moe_dtype": layer.dtype,
                "hidden_size": layer.hidden_size,
                "inter_size": layer.width,
                "topk": layer.top_k,
                "num_experts": layer.num_experts,
                "moe_tp_size": layer.tp_size,
                "moe_ep_size": 1,
                "num_tokens": layer.num_tokens,
                "distribution": layer.load,
            }
        case Attention() as batch:
            is_prefill = case.source == split.PREFILL
            return {
                "kernel_source": "triton",
                "attn_dtype": batch.dtype if is_prefill else "bfloat16",
                "kv_cache_dtype": batch.dtype,
                "num_heads": batch.num_heads,
                "num_key_value_heads": batch.num_kv_heads,
                "head_dim": batch.head_size,
                "batch_size": batch.batch_size,
                "isl": batch.length if is_prefill else 1,
                "step": 0 if is_prefill else batch.length - 1,
            }
        case DeltaRule() as step:
            return {
                "kernel_source": "fused_recurrent_gated_delta_rule_packed_decode",
                "num_k_heads": step.num_key_heads,
                "num_v_heads": step.num_value_heads,
                "batch_size": step.batch_size,
            }
        case Matmul() as linear:
            return {
                "kernel_source": "sglang_torch_linear",
                "m": linear.num_tokens,
                "n": linear.num_outputs,
                "k": linear.num_inputs,
            }
