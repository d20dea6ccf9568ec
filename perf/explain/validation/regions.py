"""Rebuilds what each of NVIDIA's rows timed: the peer's Triton launches, and the CUDA kernels around them.

Every row is the mean time of a call inside a CUDA graph that is replayed back to back. L2 is never flushed.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritium.kernels.runtime.launch import Launch, divert
from tritium.perf.explain.validation import split
from tritium.perf.explain.validation.expert_loads import SAMPLES_PER_REPLAY, choose_experts, group_into_tiles
from tritium.perf.explain.validation.peer_files import load_file
from tritium.perf.explain.validation.split import Attention, Case, DeltaRule, Experts

_DEVICE_NAME = "NVIDIA H100 80GB HBM3"
_NUM_SMS = 132
_FP8 = torch.float8_e4m3fn
_SCALE_BLOCK = 128
_MAX_KV_SPLITS = 8
_WINDOWS = {256: 1023, 512: -1}  # by head size, as SGLang counts them: the rows are Gemma 4's two kinds of layer
_DELTA_HEAD_SIZE = 128


@dataclass
class Region:
    """The work of one timed call."""

    launches: list[Launch] = field(default_factory=list)
    copied_bytes: list[int] = field(default_factory=list)  # read and written by each element-wise CUDA kernel
    num_routing_kernels: int = 0  # CUDA kernels that choose experts or sort tokens, whose bytes are negligible
    calls_per_replay: int = 1
    has_same_inputs: bool = True  # whether all calls of a replay read the same memory

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Add the Triton launches made inside this block to the region, without running them."""
        with divert(self.launches.append):
            yield


class Peers:
    """Makes regions with the code of SGLang 0.5.14 and vLLM 0.24.0, given the folders that hold those packages."""

    def __init__(self, sglang: Path, vllm: Path) -> None:
        self._sglang = sglang
        self._vllm = vllm
        self._sglang_files: dict[str, ModuleType] = {}

    def region(self, case: Case) -> Region:
        """Return what the row of a Triton case timed."""
        match case.shape:
            case Experts() if case.source == split.VLLM_EXPERTS:
                return self._vllm_experts(case.shape)
            case Experts():
                return self._sglang_experts(case.shape)
            case Attention() if case.source == split.PREFILL:
                return self._prefill(case.shape)
            case Attention():
                return self._decode(case.shape)
            case DeltaRule():
                return self._delta_rule(case.shape)
        raise ValueError(f"{case.label} runs no Triton kernel")

    def _sglang_file(self, name: str) -> ModuleType:
        """Return a module of SGLang's layers, loaded as if on an H100 with default settings."""
        if name not in self._sglang_files:
            true_on_h100 = ("is_cuda", "is_sm90_supported")
            false_on_h100 = ("is_hip", "is_cpu", "is_gfx95_supported", "cpu_has_amx_support", "get_bool_env_var")
            provided: dict[str, Any] = {
                **dict.fromkeys(true_on_h100, lambda: True),
                **dict.fromkeys(false_on_h100, lambda *args: False),
                "is_batch_invariant_mode_enabled": lambda: False,
                "get_device_name": lambda: _DEVICE_NAME,
                "get_global_server_args": lambda: SimpleNamespace(enable_deterministic_inference=False),
                "get_config": lambda: None,
                "get_moe_padding_size": lambda use_aiter: 0,
                "sglang_per_token_group_quant_fp8": lambda x, group_size: _quantised(x),
                "exp": tl.exp,
                "input_guard": lambda function: function,
            }
            with patch.object(torch.cuda, "get_device_capability", lambda: (9, 0)):
                module = load_file(self._sglang, f"sglang/srt/layers/{name}.py", provided)
            logging.getLogger(module.__name__).disabled = True  # it warns of every layer without a tuned configuration
            self._sglang_files[name] = module
        return self._sglang_files[name]

    @cached_property
    def _vllm_fused_moe(self) -> ModuleType:
        provided = {
            "tl": tl,
            "triton": triton,
            "init_logger": Mock(),
            "direct_register_custom_op": Mock(),
            "current_platform": SimpleNamespace(get_device_name=lambda: _DEVICE_NAME, is_rocm=lambda: False),
            "VLLM_BATCH_INVARIANT": False,
            "VLLM_TUNED_CONFIG_FOLDER": None,
            "get_config": lambda: None,
            "moe_align_block_size": lambda ids, tile_rows, num_experts, *_, **__: _align(ids, tile_rows, num_experts),
        }
        return load_file(self._vllm, "vllm/model_executor/layers/fused_moe/fused_moe.py", provided)

    def _sglang_experts(self, shape: Experts) -> Region:
        """Return the region of routing, sorting, two products with the gate between them, and the sum over choices."""
        configs = self._sglang_file("moe/moe_runner/triton_utils/fused_moe_triton_config")
        kernels = self._sglang_file("moe/moe_runner/triton_utils/fused_moe_triton_kernels")
        layer = _ExpertLayer(shape)
        config = layer.choose_config(configs)
        # SGLang's sorting counts one more expert, for tokens that belong to other ranks.
        tiles = _align(layer.expert_ids, config["BLOCK_SIZE_M"], shape.num_experts + 1)

        region = layer.empty_region()
        region.num_routing_kernels = 3
        region.copied_bytes = [layer.gate_up.out.nbytes + layer.down.x.nbytes, layer.sum_bytes]
        with region.recording():
            for product in (layer.gate_up, layer.down):
                if layer.is_fp8:
                    region.copied_bytes.append(3 * product.x.numel())
                tensors = (product.x, product.weight, None, product.out, None, product.weight_scales, None)
                routing = (layer.routing_weights, layer.expert_ids, *tiles, product is layer.down, product.top_k)
                kernels.invoke_fused_moe_kernel(*tensors, *routing, config, **layer.options)
        return region

    def _vllm_experts(self, shape: Experts) -> Region:
        """Return the same steps in vLLM, which sorts only if there are many tokens, and copies the result once more."""
        fused_moe = self._vllm_fused_moe
        layer = _ExpertLayer(shape)
        config = layer.choose_config(fused_moe)
        tiles = fused_moe._prepare_expert_assignment(
            layer.expert_ids, config, shape.num_tokens, shape.top_k, shape.num_experts, None
        )

        region = layer.empty_region()
        if shape.load == "balanced":
            region.calls_per_replay = 1
        region.num_routing_kernels = 2 if tiles[0] is None else 3  # without sorting, one fills in the number of rows
        gated_bytes = layer.down.x.numel() * layer.down.weight.itemsize  # the gate's kernel also quantises
        region.copied_bytes = [layer.gate_up.out.nbytes + gated_bytes, layer.sum_bytes, 2 * layer.gate_up.x.nbytes]
        if layer.is_fp8:
            region.copied_bytes.append(3 * layer.gate_up.x.numel())
        with region.recording():
            for product in (layer.gate_up, layer.down):
                x, x_scales = _quantised(product.x) if layer.is_fp8 else (product.x, None)
                tensors = (x, product.weight, product.out, x_scales, product.weight_scales)
                routing_weights = layer.routing_weights if product is layer.down else None
                routing = (routing_weights, *tiles, product is layer.down, product.top_k)
                fused_moe.invoke_fused_moe_triton_kernel(*tensors, *routing, config, **layer.options)
        return region

    def _prefill(self, shape: Attention) -> Region:
        """Return the region of storing the keys and values, then causal attention with no cached prefix."""
        dtype = _FP8 if shape.dtype == "fp8" else torch.bfloat16
        num_tokens = shape.batch_size * shape.length
        q, out = (_meta(num_tokens, shape.num_heads, shape.head_size, dtype=dtype) for _ in range(2))
        k, v, k_cache, v_cache = (_meta(num_tokens, shape.num_kv_heads, shape.head_size, dtype=dtype) for _ in range(4))
        query_starts = torch.arange(shape.batch_size + 1) * shape.length
        prefix_starts = torch.zeros(shape.batch_size + 1, dtype=torch.int32)
        prefix_slots = torch.zeros(1, dtype=torch.int64)
        window = _WINDOWS[shape.head_size]

        region = Region(copied_bytes=[2 * (k.nbytes + v.nbytes)])
        with region.recording():
            self._sglang_file("attention/triton_ops/extend_attention").extend_attention_fwd(
                *(q, k, v, out, k_cache, v_cache, query_starts, prefix_starts, prefix_slots),
                custom_mask=None,
                is_causal=True,
                mask_indptr=None,
                max_len_extend=shape.length,
                k_scale=1.0,
                v_scale=1.0,
                sliding_window_size=window,
                window_kv_offsets=torch.zeros(shape.batch_size, dtype=torch.int32) if window > 0 else None,
            )
        return region

    def _decode(self, shape: Attention) -> Region:
        """Return the region of storing one key and value a sequence, attention over splits, and their merging."""
        dtype = _FP8 if shape.dtype == "fp8" else torch.bfloat16
        batch_size = shape.batch_size
        q, out = (_meta(batch_size, shape.num_heads, shape.head_size) for _ in range(2))
        num_slots = batch_size * shape.length + 1
        k_cache, v_cache = (_meta(num_slots, shape.num_kv_heads, shape.head_size, dtype=dtype) for _ in range(2))
        partial_out = _meta(batch_size, shape.num_heads, _MAX_KV_SPLITS, shape.head_size, dtype=torch.float32)
        partial_lse = _meta(batch_size, shape.num_heads, _MAX_KV_SPLITS, dtype=torch.float32)

        window = _WINDOWS[shape.head_size]
        num_visible = min(shape.length, window) if window > 0 else shape.length
        slots = torch.arange(1, num_slots).view(batch_size, shape.length)[:, -num_visible:].flatten().clone()
        starts = torch.arange(batch_size + 1, dtype=torch.int32) * num_visible

        # SGLang chooses the number of splits in a kernel of its own, before the timed region. It is interpreted here.
        num_splits = torch.zeros(batch_size, dtype=torch.int32)
        lengths = torch.full((batch_size,), shape.length, dtype=torch.int32)
        self._sglang_file("attention/triton_ops/metadata").get_num_kv_splits_triton[(1,)](
            *(num_splits, lengths, batch_size, 1, shape.num_heads, shape.num_kv_heads, _MAX_KV_SPLITS, _NUM_SMS),
            MAX_NUM_SEQ=max(256, triton.next_power_of_2(batch_size)),
        )

        num_new_values = batch_size * shape.num_kv_heads * shape.head_size
        region = Region(copied_bytes=[4 * num_new_values * dtype.itemsize])
        if dtype == _FP8:
            region.copied_bytes += [3 * num_new_values] * 2  # the keys and the values are converted first
        with region.recording():
            self._sglang_file("attention/triton_ops/decode_attention").decode_attention_fwd(
                *(q, k_cache, v_cache, out, starts, slots, partial_out, partial_lse, num_splits, _MAX_KV_SPLITS),
                sm_scale=shape.head_size**-0.5,
                k_scale=1.0,
                v_scale=1.0,
                use_pdl=True,
            )
        return region

    def _delta_rule(self, shape: DeltaRule) -> Region:
        """Return the region of one kernel that updates each sequence's state in place."""
        size = _DELTA_HEAD_SIZE
        batch_size = shape.batch_size
        num_heads = shape.num_value_heads
        region = Region()
        # SGLang wants all tensors on one device. Those that are never touched cost no memory on the CPU.
        with region.recording():
            self._sglang_file("attention/fla/fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode(
                mixed_qkv=torch.empty(batch_size, (2 * shape.num_key_heads + num_heads) * size, dtype=torch.bfloat16),
                a=torch.empty(batch_size, num_heads, dtype=torch.bfloat16),
                b=torch.empty(batch_size, num_heads, dtype=torch.bfloat16),
                A_log=torch.empty(num_heads),
                dt_bias=torch.empty(num_heads),
                scale=size**-0.5,
                initial_state=torch.empty(batch_size, num_heads, size, size),
                out=torch.empty(batch_size, 1, num_heads, size, dtype=torch.bfloat16),
                ssm_state_indices=torch.arange(batch_size, dtype=torch.int32),
                use_qk_l2norm_in_kernel=True,
            )
        return region


@dataclass(frozen=True, eq=False)
class _Product:
    """The tensors of one of an expert layer's two matrix products."""

    x: Tensor  # [rows, inputs], not yet quantised
    weight: Tensor  # [experts, outputs, inputs]
    weight_scales: Tensor | None
    out: Tensor  # [tokens, choices, outputs]
    top_k: int  # how many rows of `out` each row of `x` gives


class _ExpertLayer:
    """The tensors and options of a layer of experts, which the two peers share."""

    def __init__(self, shape: Experts) -> None:
        self.shape = shape
        self.is_fp8 = shape.dtype == "fp8_block"
        width = shape.width // shape.tp_size
        self.gate_up = self._product(shape.hidden_size, 2 * width, shape.top_k)
        self.down = self._product(width, shape.hidden_size, 1)
        self.sum_bytes = self.down.out.nbytes + self.gate_up.x.nbytes
        choices = choose_experts(shape.load, shape.num_tokens, shape.top_k, shape.num_experts)
        self.expert_ids = torch.from_numpy(choices).int()
        self.routing_weights = _meta(shape.num_tokens, shape.top_k, dtype=torch.float32)
        self.options = {
            "compute_type": tl.bfloat16,
            "use_fp8_w8a8": self.is_fp8,
            "block_shape": [_SCALE_BLOCK, _SCALE_BLOCK] if self.is_fp8 else None,
            **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False),
        }

    def _product(self, num_inputs: int, num_outputs: int, top_k: int) -> _Product:
        shape = self.shape
        x = _meta(shape.num_tokens * shape.top_k // top_k, num_inputs)
        weight = _meta(shape.num_experts, num_outputs, num_inputs, dtype=_FP8 if self.is_fp8 else torch.bfloat16)
        scales = _meta(shape.num_experts, num_outputs // _SCALE_BLOCK, num_inputs // _SCALE_BLOCK, dtype=torch.float32)
        out = _meta(shape.num_tokens, shape.top_k, num_outputs)
        return _Product(x, weight, scales if self.is_fp8 else None, out, top_k)

    def choose_config(self, peer_module: ModuleType) -> dict[str, int]:
        """Return the tiles that the peer picks: from its shipped H100 files, or else its default."""
        config: dict[str, int] = peer_module.try_get_optimal_moe_config(
            self.gate_up.weight.shape,
            self.down.weight.shape,
            self.shape.top_k,
            "fp8_w8a8" if self.is_fp8 else None,
            self.shape.num_tokens,
            block_shape=self.options["block_shape"],
        )
        return config

    def empty_region(self) -> Region:
        return Region(calls_per_replay=SAMPLES_PER_REPLAY, has_same_inputs=self.shape.load == "balanced")


def _meta(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device="meta")


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return tensors shaped like the FP8 values of `x` [rows, inputs] and their scales."""
    num_rows, num_inputs = x.shape
    return _meta(num_rows, num_inputs, dtype=_FP8), _meta(num_rows, num_inputs // _SCALE_BLOCK, dtype=torch.float32)


def _align(expert_ids: Tensor, tile_rows: int, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Stand in for the peers' `moe_align_block_size`."""
    tiles = group_into_tiles(expert_ids.numpy(), tile_rows, num_experts)
    return torch.tensor(tiles.pair_ids), torch.tensor(tiles.expert_ids), torch.tensor([tiles.num_rows]).int()
