"""Writes the files beside it with AutoAWQ 0.2.7 and AutoGPTQ 0.7.1, which no longer import with today's transformers.

pip install --no-deps --target FOLDER autoawq==0.2.7.post3 auto-gptq==0.7.1
PYTHONPATH=tests python tests/models/quantised/packed/write.py FOLDER
"""

import sys
import tempfile
from importlib import import_module
from types import ModuleType

import torch
from safetensors.torch import save_file

from support import save_tiny
from support.quantised import ONE_LAYER, PACKED, PACKINGS, on_a_grid, projections, tensors_of

# Only their layers are imported, without what their packages' __init__ files would bring.
for package in "awq", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules":
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [f"{sys.argv[1]}/{package.replace('.', '/')}"]
awq, gptq = import_module("awq.modules.linear.gemm"), import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")

with tempfile.TemporaryDirectory() as folder:
    shapes = {name: each.shape for name, each in projections(tensors_of(save_tiny(folder, **ONE_LAYER))).items()}
for file, scheme in PACKINGS.items():
    tensors, sizes = {}, (scheme["bits"], scheme["group_size"])
    for seed, (name, (outputs, inputs)) in enumerate(shapes.items()):
        plain = torch.nn.Linear(inputs, outputs, bias=False)
        plain.weight.data, scales, zeros, groups = on_a_grid(scheme, (outputs, inputs), seed)
        if scheme["quant_method"] == "awq":
            layer = awq.WQLinear_GEMM.from_linear(plain, *sizes, scales=scales.t().contiguous(), zeros=zeros.t())
            read = awq.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, *sizes)
        else:
            layer = gptq.QuantLinear(*sizes, inputs, outputs, bias=True)
            layer.pack(plain, scales, zeros, groups)
            layer.scales = layer.scales.half()
            read = layer(torch.eye(inputs).half())
        torch.testing.assert_close(read.t().float(), plain.weight.data, atol=1e-3, rtol=0)
        tensors |= {name.replace("weight", leaf): each.contiguous() for leaf, each in layer.state_dict().items()}
    save_file(tensors, PACKED / f"{file}.safetensors")
