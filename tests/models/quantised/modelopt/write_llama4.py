"""Writes the folders of Llama 4 beside it with NVIDIA ModelOpt 0.49.0. write.py says how to install and run that.

Each folder has what ModelOpt's export adds to the plain checkpoint or changes in it. As in NVIDIA's published
checkpoints, attention stays unquantised.
"""

import copy
import json
import tempfile
from pathlib import Path
from unittest import mock

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.nn import TensorQuantizer
from safetensors.torch import save_file

from support import prompt_of
from support.llama4 import save_llama4
from support.quantised import MODELOPT, tensors_of

SAMPLES = {"llama4-fp8": mtq.FP8_DEFAULT_CFG, "llama4-nvfp4": mtq.NVFP4_DEFAULT_CFG}


def write(sample, preset, scratch):
    source = save_llama4(scratch / "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    preset = copy.deepcopy(preset)
    preset["quant_cfg"].append({"quantizer_name": "*self_attn*", "enable": False})
    with mock.patch.object(TensorQuantizer, "_fake_quantize", lambda self, inputs: inputs):
        mtq.quantize(model, preset, lambda model: model(torch.tensor([prompt_of(40)])))
        export_hf_checkpoint(model, export_dir=scratch / "exported")

    plain = tensors_of(source)
    exported = tensors_of(scratch / "exported")
    assert plain.keys() <= exported.keys()
    changed = {name: tensor for name, tensor in exported.items() if name not in plain or tensor.element_size() == 1}
    folder = MODELOPT / sample
    folder.mkdir(exist_ok=True)
    save_file(changed, folder / "model.safetensors")
    settings = json.loads((scratch / "exported" / "hf_quant_config.json").read_text())
    (folder / "hf_quant_config.json").write_text(json.dumps(settings, indent=1) + "\n")


for sample, preset in SAMPLES.items():
    with tempfile.TemporaryDirectory() as scratch:
        write(sample, preset, Path(scratch))
