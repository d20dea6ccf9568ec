"""A prediction head as DeepSeek's report defines it, on a one-layer model of transformers and with no cache."""

import copy
import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from support import reference

_QWEN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}


class PredictionHead(nn.Module):
    def __init__(self, path, **changes):
        """`changes` give the config of its layer."""
        super().__init__()
        self.path, self.targets = path, [reference(path)]
        config = copy.deepcopy(self.targets[0].config)
        config.update({"num_hidden_layers": 1, "first_k_dense_replace": 0, "use_cache": False} | changes)
        self.body, hidden = transformers.AutoModel.from_config(config), config.hidden_size
        final_norm = getattr(self.body, "norm", None) or self.body.norm_f
        self.enorm, self.hnorm = copy.deepcopy(final_norm), copy.deepcopy(final_norm)
        self.eh_proj, generator = nn.Linear(2 * hidden, hidden, False), torch.Generator().manual_seed(2)
        for name, weight in self.state_dict().items():
            weight.normal_("norm" in name, 0.2, generator=generator)

    def forward(self, next_ids, hidden):
        embedded = self.targets[0].get_input_embeddings()(next_ids)
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        return self.body(inputs_embeds=joined).last_hidden_state

    @torch.no_grad()
    def logits_after(self, known, guesses):
        """For the token after `guesses`, which follow the `known` tokens."""
        ids, hidden = list(known[1:]), self.targets[0].model(torch.tensor([known[:-1]])).last_hidden_state
        for guess in guesses:
            hidden = torch.cat([hidden, self(torch.tensor([ids]), hidden)[:, -1:]], 1)
            ids.append(guess)
        return self.targets[0].lm_head(self(torch.tensor([ids]), hidden)[0, -1])

    def learn(self, sequences, steps):
        """These very sequences, two tokens ahead."""
        target, ids, optimizer = self.targets[0], torch.tensor(sequences), torch.optim.Adam(self.parameters(), 2e-2)
        seen = target.model(ids).last_hidden_state
        for _ in range(steps):
            hidden = self(ids[:, 1:-1], seen[:, :-2])
            loss = nn.functional.cross_entropy(target.lm_head(hidden).flatten(0, 1), ids[:, 2:].flatten())
            optimizer.zero_grad()
            (loss + nn.functional.smooth_l1_loss(hidden, seen[:, 1:-1])).backward()
            optimizer.step()
        return self

    def tensors(self, index):
        """As they are published: DeepSeek's as layer `index`, with copies of what it shares; Qwen's as `mtp`."""
        if self.targets[0].config.model_type == "nemotron_h":
            return self.nemotron_tensors()
        own = {name.removeprefix("body."): each for name, each in self.state_dict().items() if "embed_" not in name}
        for name in [name for name in own if re.search(r"experts\.(gate_up|down)_proj$", name)]:
            parts, prefix = ("gate", "up") if "gate_up" in name else ("down",), name.rpartition(".")[0]
            for expert, weight in enumerate(own.pop(name)):
                own |= {f"{prefix}.{expert}.{p}_proj.weight": w for p, w in zip(parts, weight.chunk(len(parts)))}  # noqa: B905
        target = self.targets[0]
        if target.config.model_type.startswith("qwen"):
            return {"mtp." + re.sub(r"^\w+", lambda m: _QWEN.get(m[0], m[0]), name): each for name, each in own.items()}
        own["shared_head.norm.weight"] = own.pop("norm.weight")
        own |= {
            "embed_tokens.weight": target.model.embed_tokens.weight,
            "shared_head.head.weight": target.lm_head.weight,
        }
        return {f"model.layers.{index}.{name.removeprefix('layers.0.')}": each for name, each in own.items()}

    def nemotron_tensors(self):
        """Nemotron's are `mtp`, with the projection in the first layer and the final norm in the second."""
        tensors = {"mtp.layers.1.final_layernorm.weight": self.body.norm_f.weight}
        for name in "enorm", "hnorm", "eh_proj":
            tensors[f"mtp.layers.0.{name}.weight"] = getattr(self, name).weight
        for name, weight in self.body.layers.state_dict(prefix="mtp.layers.").items():
            experts, _, projection = name.rpartition(".")
            if experts.endswith(".experts"):
                tensors |= {f"{experts}.{expert}.{projection}.weight": matrix for expert, matrix in enumerate(weight)}
            else:
                tensors[name] = weight
        return tensors

    def save(self, folder, alone=False):
        """With the target, or alone as a model of one layer."""
        shutil.copytree(self.path, folder, dirs_exist_ok=True)
        file, config = Path(folder, "model.safetensors"), json.loads(Path(folder, "config.json").read_text())
        num_layers = self.targets[0].config.num_hidden_layers
        tensors = self.tensors(0) if alone else load_file(file) | self.tensors(num_layers)
        save_file({name: each.clone() for name, each in tensors.items()}, file)
        if alone:
            config |= {"num_hidden_layers": 1, "architectures": [config["architectures"][0] + "NextN"]}
            Path(folder, "config.json").write_text(json.dumps(config))
        return str(folder)
