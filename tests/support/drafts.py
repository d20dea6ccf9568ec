"""Drafters for tiny models, and EAGLE heads as their papers define them, on transformers' layers and with no cache."""

import copy
import json
import random
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from support import prompt_of, reference

DRAFT_VOCAB = 200


def draft_at_random(bench, seed=0, none=0.2):
    """Whatever the draft_policy would say, steps get drafts of every size, or none. It takes a core or replica too."""
    draft_policy, rng = getattr(bench, "core", bench).scheduler.draft_policy, random.Random(seed)

    def choose(candidates):
        fitting = [
            draft
            for draft in draft_policy.drafts
            if 0 < (candidates.free_slots >= draft.reach).sum() * draft.width <= draft_policy.max_tokens
        ]
        return rng.choice(fitting + fitting[-1:]) if fitting and rng.random() >= none else None

    draft_policy.choose = choose
    return bench


def logit_errors(bench, head, columns=slice(None)):
    """A list that gets how far the drafter's logits are from `head`'s, for each node of the first request."""
    drafter, tables, errors, levels = bench.core.runner.decoding.drafter, bench.core.runner.lowering.tables, [], []
    propose, logits_of = drafter.propose, drafter.model.head

    def checked(root, draft):
        levels.clear()
        proposal = propose(root, draft)
        ids, parents = proposal
        known, paths = tables.tokens[root.rows[0], : root.seq_lens[0]].tolist(), [[]]
        _, tokens, expanded, above = (each[0].tolist() for each in drafter.candidates)
        for node in range(1, 1 + (draft.depth - 1) * draft.branches):
            paths.append(
                ids[0, 1 : node + 1].tolist() if parents is None else [*paths[above[node]], tokens[expanded[node]]]
            )
        for path, logits in zip(paths, torch.cat(levels), strict=True):
            errors.append(float((logits - head.logits_after(known, path)[columns]).abs().max()))
        return proposal

    drafter.propose, drafter.model.head = (
        checked,
        lambda hidden: (levels.append(logits_of(hidden).clone()), levels[-1])[1],
    )
    return errors


def save_twin(folder, path, noise=0.015):
    """The model with a little noise on its weights."""
    shutil.copytree(path, folder, dirs_exist_ok=True)
    generator, file = torch.Generator().manual_seed(1), Path(folder, "model.safetensors")
    weights = {
        name: each + noise * torch.randn(each.shape, generator=generator) for name, each in load_file(file).items()
    }
    save_file(weights, file)
    return str(folder)


class Head(nn.Module):
    def __init__(self, path, version, taps=None):
        super().__init__()
        self.targets, self.version = [reference(path)], version
        self.config = config = copy.deepcopy(self.targets[0].config)
        layers, hidden = config.num_hidden_layers, config.hidden_size
        self.taps = [tap + 1 for tap in taps] if taps else [2, layers // 2, layers - 3]  # the layers that they enter
        torch.manual_seed(version)
        layer, self.rotary = llama.LlamaDecoderLayer(config, 0), llama.LlamaRotaryEmbedding(config)
        if version == 1:
            layer.input_layernorm = nn.Identity()
            self.layers, self.fc = nn.ModuleList([layer]), nn.Linear(2 * hidden, hidden)
            return
        for name in "q_proj", "k_proj", "v_proj":
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, getattr(layer.self_attn, name).out_features, False))
        layer.hidden_norm, self.norm = (llama.LlamaRMSNorm(hidden, config.rms_norm_eps) for _ in range(2))
        self.midlayer, self.fc = layer, nn.Linear(3 * hidden, hidden, False)
        self.lm_head, self.ids = nn.Linear(hidden, DRAFT_VOCAB, False), torch.randperm(256)[:DRAFT_VOCAB].sort().values
        for name, weight in self.named_parameters():
            if "norm" in name:
                weight.data.normal_(1, 0.2)

    def observe(self, ids):
        """What the target shows of ids [batch, tokens], and its logits."""
        target, outputs = self.targets[0], []
        hooks = [each.register_forward_hook(lambda _, __, out: outputs.append(out)) for each in target.model.layers]
        final = target.model(ids).last_hidden_state
        for hook in hooks:
            hook.remove()
        return final if self.version == 1 else torch.cat([outputs[tap - 1] for tap in self.taps], -1), target.lm_head(
            final
        )

    def condense(self, seen):
        return seen if self.version == 1 else self.fc(seen)

    def forward(self, next_ids, hidden):
        """The next hidden states, and logits over the target's vocabulary."""
        target, count = self.targets[0], next_ids.shape[1]
        embedded, mask = target.model.embed_tokens(next_ids), torch.full((1, 1, count, count), -torch.inf).triu(1)
        given = {"position_embeddings": self.rotary(hidden, torch.arange(count)[None]), "attention_mask": mask}
        if self.version == 1:
            hidden = self.layers[0](self.fc(torch.cat([embedded, hidden], -1)), **given)
            return hidden, target.lm_head(hidden)
        layer = self.midlayer
        hidden = (
            hidden
            + layer.self_attn(torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(hidden)], -1), **given)[0]
        )
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits = hidden.new_full((*next_ids.shape, self.config.vocab_size), -1e9)
        return hidden, logits.index_copy(2, self.ids, self.lm_head(self.norm(hidden)))

    @torch.no_grad()
    def logits_after(self, known, guesses):
        """For the token after `guesses`, which follow the `known` tokens."""
        ids, hidden = list(known[1:]), self.condense(self.observe(torch.tensor([known[:-1]]))[0])
        for guess in guesses:
            hidden = torch.cat([hidden, self(torch.tensor([ids]), hidden)[0][:, -1:]], 1)
            ids.append(guess)
        return self(torch.tensor([ids]), hidden)[1][0, -1]

    def learn(self, steps):
        """To predict the target's distribution two tokens ahead, on the target's own continuations.

        A random target has little to learn from, so the first four prompts are in every batch.
        """
        ids = torch.tensor([prompt_of(12, seed) for seed in range(128)])
        ids = self.targets[0].generate(ids, max_new_tokens=20, min_new_tokens=20, do_sample=False, pad_token_id=0)
        (seen, wanted), optimizer = self.observe(ids), torch.optim.Adam(self.parameters(), 1e-2)
        if self.version == 3:
            wanted = torch.full_like(wanted, -torch.inf).index_copy(2, self.ids, wanted[..., self.ids])
        for _ in range(steps):
            some = torch.cat([torch.arange(4), torch.randint(len(ids), (12,))])
            hidden, logits = self(ids[some, 1:], self.condense(seen[some, :-1]))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), wanted[some, 1:].softmax(-1).flatten(0, 1))
            loss += nn.functional.smooth_l1_loss(hidden, seen[some, 1:]) if self.version == 1 else 0
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self

    def save(self, folder, taps=None, pickled=False):
        config = self.config.to_dict() | {"num_hidden_layers": 1, "max_position_embeddings": 16}
        tensors = {name: each.clone() for name, each in self.state_dict().items()}
        if self.version == 1:
            tensors["embed_tokens.weight"] = self.targets[0].model.embed_tokens.weight.clone()
        else:
            config |= {"draft_vocab_size": DRAFT_VOCAB, "architectures": ["LlamaForCausalLMEagle3"]}
            config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": taps}} if taps else {}
            is_kept = torch.isin(torch.arange(config["vocab_size"]), self.ids)
            tensors |= {"d2t": self.ids - torch.arange(DRAFT_VOCAB), "t2d": is_kept}
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(config))
        if pickled:
            torch.save(tensors, Path(folder, "pytorch_model.bin"))
        else:
            save_file(tensors, Path(folder, "model.safetensors"))
        return str(folder)


def save_head(folder, path, version, taps=None):
    return Head(path, version, taps).learn(150).save(folder, taps)
