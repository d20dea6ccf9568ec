"""DeepSeek V4's prediction head without a cache: plain torch around the one layer of a model of transformers."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support import HIDDEN, reference
from support.v4 import save_v4

# From the names that transformers saves a model of one layer under, to DeepSeek's names within a head.
_PUBLISHED_NAMES = {r"^model\.": "", r"^layers\.0\.": "", r"^hc_head\.hc": "hc_head", r"attn\.norm": "attn.kv_norm"}


class V4Head:
    """A head with random weights for the model at `path`. Its layer is saved in `folder`."""

    def __init__(self, path, folder):
        self.path = path
        self.target = reference(path)
        one_layer = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
        file = Path(save_v4(folder, **one_layer), "model.safetensors")
        # Flipped, since they were drawn with the seed of the target's first layer.
        self.body_tensors = {name: tensor.flip(-1) for name, tensor in load_file(file).items()}
        save_file(self.body_tensors, file, {"format": "pt"})
        self.body = reference(str(folder)).model

        generator = torch.Generator().manual_seed(3)
        self.weights = {name: torch.normal(1, 0.2, (HIDDEN,), generator=generator) for name in ("enorm", "hnorm")}
        for name in "e_proj", "h_proj":
            self.weights[name] = torch.normal(0, 0.2, (HIDDEN, HIDDEN), generator=generator)

    def _project(self, x, norm, projection):
        mean_square = x.square().mean(-1, keepdim=True)
        normalised = x * torch.rsqrt(mean_square + self.target.config.rms_norm_eps) * self.weights[norm]
        return normalised @ self.weights[projection].T

    def _run(self, next_ids, streams):
        """Return the head's streams [1, tokens, streams, hidden], and its final hidden states."""
        from_tokens = self._project(self.target.model.embed_tokens(torch.tensor([next_ids])), "enorm", "e_proj")
        inputs = self._project(streams, "hnorm", "h_proj") + from_tokens[:, :, None]
        with self.body.layers[0].register_forward_pre_hook(lambda _, args: (inputs, *args[1:])):
            return _streams_and_hidden(self.body, next_ids)

    def logits_after(self, known, guesses):
        """Return the logits for the token after `guesses`, which follow the `known` tokens."""
        next_ids = list(known[1:])
        streams, _ = _streams_and_hidden(self.target.model, known[:-1])
        for guess in guesses:
            predicted, _ = self._run(next_ids, streams)
            streams = torch.cat([streams, predicted[:, -1:]], 1)
            next_ids.append(guess)
        _, hidden = self._run(next_ids, streams)
        return self.target.lm_head(hidden[0, -1])

    def tensors(self):
        """Return the head's tensors as DeepSeek publishes them, with copies of what it shares with the target."""
        tensors = {f"{name}.weight": weight for name, weight in self.weights.items()}
        for name, tensor in self.body_tensors.items():
            for pattern, replacement in _PUBLISHED_NAMES.items():
                name = re.sub(pattern, replacement, name)
            if not name.startswith(("embed", "head.", "lm_head.")):
                tensors[name] = tensor
        tensors["emb.tok_emb.weight"] = self.target.model.embed_tokens.weight
        tensors["head.weight"] = self.target.lm_head.weight
        return {f"mtp.0.{name}": tensor.clone() for name, tensor in tensors.items()}

    def save(self, folder):
        """Save the target with this head, and the start of a second one."""
        file = Path(shutil.copytree(self.path, folder, dirs_exist_ok=True), "model.safetensors")
        save_file(load_file(file) | self.tensors() | {"mtp.1.enorm.weight": torch.ones(HIDDEN)}, file)
        return str(folder)


def _streams_and_hidden(model, ids):
    """Run a model of transformers. Return its streams before they are merged, and its final hidden states."""
    streams = []
    with model.hc_head.register_forward_pre_hook(lambda _, args: streams.append(args[0])):
        hidden = model(torch.tensor([ids]), use_cache=False).last_hidden_state
    return streams[0], hidden
