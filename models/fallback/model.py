"""A `Decoder` whose layers are transformers' code, traced, around tritium's blocks."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tritium.batch.tables import Step, TokenInput
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.fallback.attention import longest_independent_context
from tritium.models.fallback.blocks import PlainTensors
from tritium.models.fallback.cutting import Cut, Wiring
from tritium.models.fallback.names import Names
from tritium.models.fallback.recorder import LENGTHS, facts
from tritium.models.fallback.sharding import shard_network
from tritium.models.fallback.swapping import Swap
from tritium.models.fallback.tracing import Parts, Trace, trace_network
from tritium.models.fallback.transformers_model import DERIVED_TENSORS, build_network, converted_tensors
from tritium.models.layers.caches import Context
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.experts import Experts
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import checkpoint_tensors
from tritium.models.loading.stored import Stored
from tritium.models.model import MAX_CARRY_LEN, Carry, RunLayer
from tritium.models.setup import ModelSetup
from tritium.models.weights.shard import Share


class Architecture(NamedTuple):
    """What is known of a model before it is built."""

    checkpoint: Checkpoint  # it may bring the model's code
    parts: Parts
    names: Names
    takes_embeddings: bool  # whether transformers' `inputs_embeds` stands for the embedding module's output alone


class TracedLayer(nn.Module):
    """The base class of a traced model's layers. Each kind of layer is a subclass with a generated `forward`."""

    plain: PlainTensors
    wiring: Wiring


class TracedEnd:
    """The generated code before or after a model's layers, in the form of a layer, so that it can be compiled."""

    def __init__(self, function: Callable[..., Carry], model: nn.Module) -> None:
        self.function = function
        self.model = model

    def __call__(self, *args: Any) -> Carry:
        *inputs, _context, _cache = args
        return self.function(self.model, *inputs)


class _Functions(NamedTuple):
    """The generated code outside the layers."""

    embed: TracedEnd
    finish: TracedEnd
    head: Callable[..., Carry] | None


class Fallback(Decoder):
    """The base class of traced models. `check.fallback_family` derives one for a checkpoint."""

    tasks = ("generate", "embed")
    is_fallback = True
    architecture: ClassVar[Architecture]
    # These serve only the methods that `Decoder.__init__` calls, and are dropped afterwards.
    _trace: Trace
    _swap: Swap
    _cut: Cut
    _layer_classes: dict[Callable[..., Carry], type[TracedLayer]]

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        checkpoint, parts, _, takes_embeddings = self.architecture
        with torch.inference_mode(False):  # only other tensors count their changes in place, which the trace reads
            network = build_network(checkpoint, config, "generate", kernels.dtype, torch.device("meta"))
            splits = shard_network(network, parts.layers, kernels.ranks.attention)
        trace = trace_network(network, parts, kernels.dtype, takes_embeddings)
        swap = Swap(trace, kernels, splits, setup.max_len)
        cut = Cut(trace, splits, self.own_name)
        vars(self).update(_trace=trace, _swap=swap, _cut=cut, _layer_classes={})
        # A config may say one thing about tied weights, and its text part another. The network shows what holds.
        text_config = copy.copy(config.get_text_config())
        head_weight = network.get_submodule(parts.head).weight
        text_config.tie_word_embeddings = head_weight is network.get_submodule(parts.embedding).weight
        super().__init__(text_config, kernels, setup)

        self.hidden_size = facts(trace.hidden).value.shape[-1]
        self.inputs = [declared for declared in self.inputs if declared.name != "input_embeds"]
        if takes_embeddings:
            self.inputs.append(TokenInput("input_embeds", (self.embed_tokens.columns.whole,), kernels.dtype))
        self.top_k = swap.top_k
        self.ignores = self._unread_patterns(network)
        if kernels.ranks.pipeline.size > 1 and max(map(len, cut.carries.values())) > MAX_CARRY_LEN:
            raise InputError(f"pipeline stages pass on at most {MAX_CARRY_LEN} tensors, and its layers need more")
        output_shapes = [[facts(node).value.shape for node in cut.outputs(index)] for index in range(self.num_layers)]
        stream_shape = 1, LENGTHS[0], config.get_text_config().hidden_size
        self.has_one_stream = all(shapes == [stream_shape] for shapes in output_shapes)
        del self._trace, self._swap, self._cut, self._layer_classes

    @classmethod
    def longest(cls, config: Any) -> int:
        return longest_independent_context(config)

    @classmethod
    def text_config(cls, config: Any) -> Any:
        return config.get_text_config()

    # Building.

    def layer_count(self, config: Any) -> int:  # type: ignore[override]
        return self._trace.num_layers

    def build(self, config: Any, kernels: Kernels) -> None:
        table = self._trace.network.get_submodule(self._trace.parts.embedding)
        self.embed_tokens = Embedding(kernels, *table.weight.shape)
        self.plain = PlainTensors(kernels)
        self.functions = _Functions(
            TracedEnd(self._cut.embed(self.plain), self),
            TracedEnd(self._cut.finish(self.plain), self),
            self._cut.head(self.plain) if self.task == "generate" else None,
        )

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        plain = PlainTensors(kernels)
        function, wiring = self._cut.layer(index, plain)
        if function not in self._layer_classes:  # torch.compile shares code among the modules of one class
            self._layer_classes[function] = type("TracedLayer", (TracedLayer,), {"forward": function})
        layer = self._layer_classes[function]()
        layer.wiring = wiring
        for name, make_block in self._swap.blocks[index + 1].items():
            _add_block(layer, name, make_block())
        layer.plain = plain
        return layer

    def _build_head(self, config: Any, kernels: Kernels, is_tied: bool) -> None:
        if self.task != "generate":
            return
        head = self._trace.network.get_submodule(self._trace.parts.head)
        self.vocabulary_share = Share.padded(self.ranks, head.out_features)
        tied_to = self.embed_tokens.weight if is_tied else None
        has_bias = head.bias is not None
        self.lm_head = Linear(kernels, head.in_features, [self.vocabulary_share], has_bias, tied_to=tied_to)
        if not self.is_last and not is_tied:
            self.lm_head.to("meta")

    def _unread_patterns(self, network: Any) -> tuple[str, ...]:
        """Return patterns for the tensors that text never reaches, and those that transformers leaves unread too."""
        read_modules = {"embed_tokens", "lm_head"}
        read_tensors: set[str] = set()
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                read_modules.update(module.part_names(name))
            elif isinstance(module, Experts):
                read_modules.add(name)
            elif isinstance(module, PlainTensors):
                read_tensors.update(module.attributes)
        own_names = {self.own_name(name) for name in network.state_dict()}
        read = {name for name in own_names if name in read_tensors or name.rpartition(".")[0] in read_modules}
        read |= {name for name in own_names if name.partition(".")[0] in self.towers}
        patterns = [f"^{re.escape(name)}$" for name in own_names - read]

        # transformers' patterns are for its own names, in which only the beginning differs.
        layers_name = re.escape(self.architecture.parts.layers).replace(r"\.", r"\\?\.")
        for declared in [*(network._keys_to_ignore_on_load_unexpected or ()), DERIVED_TENSORS.pattern]:
            pattern = re.sub(rf"^\^?{layers_name}", "^layers", declared)
            # They hold only for tensors that the model lacks.
            exceptions = "".join(f"(?!{re.escape(name)}$)" for name in read if re.search(pattern, name))
            patterns.append(f"^{exceptions}.*?(?:{pattern})")
        return tuple(patterns)

    # Running.

    def embed(self, step: Step) -> Carry:
        supplied = step.inputs["input_embeds"] if self.architecture.takes_embeddings else None
        return self.run_end(self.functions.embed, (step.input_ids, step.positions[0], supplied), None, ())

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        """Run some layers. `run` sees only the tensors of the carry that a layer reads, and those that it adds."""

        def run_within_carry(layer: Any, carry: Carry, context: Context, cache: Any) -> Carry:
            reads, next_carry = layer.wiring
            outputs = run(layer, tuple(carry[place] for place in reads), context, cache)
            available = *outputs, *carry
            return tuple(available[place] for place in next_carry)

        return super().run_layers(step, caches, run_within_carry, carry, layers)

    def finish(self, carry: Carry) -> Tensor:
        return self.run_end(self.functions.finish, carry, None, ())[0]

    def head(self, hidden: Tensor) -> Tensor:
        """Return the logits of hidden states, by all that the model does after its backbone, scales and caps too."""
        assert self.functions.head is not None
        return self.functions.head(self, hidden)[0].to(self.dtype)

    def logits_of(self, hidden: Tensor) -> Tensor:
        """Return the output layer's product with hidden [count, hidden]. The traced head calls it."""
        return super().head(hidden)

    # Loading.

    @classmethod
    def own_name(cls, name: str) -> str:
        return cls.architecture.names.own_name(name)

    @classmethod
    def tensors(cls, checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> list[Stored]:
        """Return a checkpoint's tensors. If transformers converts any as it loads them, it reads them all."""
        tensors = checkpoint_tensors(checkpoint)
        names = cls.architecture.names
        converted = names.first_converted(tensor.name for tensor in tensors)
        if converted is None:
            # As in transformers, a checkpoint may have parts that the model lacks, but nothing more in its layers.
            return [tensor for tensor in tensors if names.is_expected(tensor.name)]
        if checkpoint.scheme and not checkpoint.scheme.is_at_load:
            raise InputError(
                f"transformers converts {converted} as it loads it, which cannot be done in a quantised checkpoint; "
                "quantise the original at load instead"
            )
        return converted_tensors(cls.architecture.checkpoint, checkpoint, config, dtype)

    def after_loading(self, has_random_weights: bool) -> None:
        """Let the experts' weights take a faster layout, and keep random weights from scaling activations away."""
        for module in self.modules():
            if has_random_weights and isinstance(module, PlainTensors):
                module.fill_neutral()
        for index in self.own_layers:
            for name, module in self.layers[index].named_modules():
                if isinstance(module, Experts):
                    module.pack(self.top_k[name])


def _add_block(layer: nn.Module, name: str, block: nn.Module) -> None:
    """Give a layer a block under a dotted name, with empty modules on the way to it."""
    *path, leaf = name.split(".")
    parent = layer
    for word in path:
        if word not in parent._modules:
            parent.add_module(word, nn.Module())
        parent = parent.get_submodule(word)
    parent.add_module(leaf, block)
