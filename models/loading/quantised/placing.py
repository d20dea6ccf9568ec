"""Gives the layers of a quantised model their weights.

Such a model is built with a `matrix` that takes no memory in place of each weight, and whose values are its row
numbers. A slot's target, being a view of it, therefore says which rows the slot fills, whatever the layer is.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError, located
from tritium.kernels.linear.quantised import Form, random_weight
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs
from tritium.models.decoder import Decoder, is_elsewhere
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear, is_deferred
from tritium.models.layers.moe import Experts
from tritium.models.loading.quantised.matrix import Matrix, quantise
from tritium.models.loading.quantised.products import Quantised, SideBySide, Unquantised
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.stored import Stored
from tritium.models.weights.slots import Slot, parameter

Pair = tuple[Slot, Stored]


class _Holder(NamedTuple):
    module: Any
    leaf: str
    product: str  # the attribute that multiplies by it
    form: Form | None  # if no checkpoint says otherwise

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.leaf)

    def keep(self, weight: Tensor) -> None:
        setattr(self.module, self.leaf, nn.Parameter(weight, requires_grad=False))

    def hand_to(self, product: nn.Module) -> None:
        """The weight stays for its shape, but as no parameter."""
        weight = self.weight.data
        delattr(self.module, self.leaf)
        setattr(self.module, self.leaf, weight)
        setattr(self.module, self.product, product)


def _holders(model: Decoder, kernels: Kernels, scheme: Scheme) -> Iterator[_Holder]:
    """Heads and encoders are quantised only if the checkpoint has them so."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear | Experts) and not is_elsewhere(module, kernels):
            is_expert, is_usual = isinstance(module, Experts), name.startswith("layers.")
            names = [f"{name}.0.up_proj"] if isinstance(module, Experts) else module.part_names(name)
            leaves = (("gate_up_proj", "gate_up"), ("down_proj", "down")) if is_expert else (("weight", "multiply"),)
            for leaf, product in leaves:
                if is_deferred(weight := getattr(module, leaf)):
                    form = scheme.form(names[0], _whole_inputs(module, leaf, weight), is_expert) if is_usual else None
                    yield _Holder(module, leaf, product, form)


def _whole_inputs(module: Any, leaf: str, weight: Tensor) -> int:
    if isinstance(module, Linear):
        return module.columns.whole
    return module.units.whole if leaf == "down_proj" else weight.shape[-1]


def place_weights(model: Decoder, kernels: Kernels, scheme: Scheme, pairs: Iterable[Pair]) -> list[Pair]:
    """Returns the pairs that are left to fill."""
    holders = {each.weight.untyped_storage().data_ptr(): each for each in _holders(model, kernels, scheme)}
    owned: defaultdict[int | None, list[Pair]] = defaultdict(list)
    for slot, stored in pairs:
        if not slot.target.is_meta and slot.target.numel():
            address = slot.target.untyped_storage().data_ptr()
            owned[address if address in holders else None].append((slot, stored))
    for address, holder in holders.items():
        form = holder.form if scheme.method == "at_load" else None
        pieces = (piece for pair in owned[address] for piece in _pieces(*pair, form, kernels.device))
        with located(owned[address][0][1].name if owned[address] else None):
            (_place_experts if isinstance(holder.module, Experts) else _place_linear)(holder, kernels, pieces)
    return owned[None]


def _pieces(slot: Slot, stored: Stored, form: Form | None, device: torch.device) -> Iterator[tuple[Tensor, Any]]:
    """Row numbers, and a `Matrix` or plain weights for them. With a `form`, plain weights are quantised."""
    target, is_stacked = slot.target, len(stored.shape) == 3
    axis = next(i for i in range(target.ndim) if not target.stride(i) and target.shape[i] > 1)
    is_transposed, numbers = axis < target.ndim - 1, target.select(axis, 0).long()
    if stored.matrix and stored.transposed != is_transposed:
        raise InputError("this model stores its weights transposed, which is not supported in this quantised format")
    region = (*slot.region, *[slice(None)] * 3)[: len(stored.shape)]
    rows, columns = region[-2:][:: -1 if is_transposed else 1]

    def floats(expert: int | None, columns: slice) -> Tensor:
        own = (columns, rows) if is_transposed else (rows, columns)
        weight = stored.read(own) if expert is None else stored.read((slice(expert, expert + 1), *own))[0]
        return (slot.convert(weight).t() if is_transposed else slot.convert(weight)).to(device)

    for place, expert in enumerate(range(stored.shape[0])[region[0]] if is_stacked else [None]):
        own = (numbers[place] if is_stacked else numbers).flatten()
        if stored.matrix:
            yield own, stored.matrix(expert, device).part(rows, columns)
        elif form:  # whole rows, so that every layout has the same weights
            yield own, quantise(floats(expert, slice(None)), form).part(slice(None), columns)
        else:
            yield own, floats(expert, columns)


def _signature(piece: Matrix | Tensor) -> Any:
    if isinstance(piece, Tensor):
        return None
    return piece.form, piece.scales.dtype, None if piece.order is None else piece.order.tolist()


def _assembled(
    kernels: Kernels, shape: tuple[int, ...], pieces: Iterable[tuple[Tensor, Any]], first: int = 0
) -> Quantised | Tensor:
    """Rows that no piece fills are zeros."""
    found: list[Any] = []
    for numbers, piece in pieces:
        parts = (piece.to(kernels.dtype),) if isinstance(piece, Tensor) else piece.packed()
        if len(shape) == 3 and isinstance(piece, Matrix) and piece.order is not None:
            raise InputError("experts in activation order (desc_act, actorder) are not supported")
        if not found:
            model, signature = piece, _signature(piece)
            found = [parts[0].new_zeros(*shape[:-1], parts[0].shape[1])]
            found += [None if each is None else each.new_zeros(*shape[:-2], len(each), shape[-2]) for each in parts[1:]]
        if _signature(piece) != signature:
            raise InputError(
                "some experts of its layer are quantised in another form; if those are the shared ones, set "
                "disable_shared_experts_fusion"
            )
        place = (numbers // shape[-2], numbers % shape[-2]) if len(shape) == 3 else (numbers - first,)
        found[0][place] = parts[0]
        for whole, part in zip(found[1:], parts[1:], strict=True):
            if part is not None:
                whole.mT[place] = part.t()
    return found[0] if isinstance(model, Tensor) else Quantised(kernels, model.form, *found, model.order)  # type: ignore[call-arg]


def _place_experts(holder: _Holder, kernels: Kernels, pieces: Iterable[tuple[Tensor, Any]]) -> None:
    made = _assembled(kernels, holder.weight.shape, pieces)
    if isinstance(made, Tensor):
        holder.keep(made)
    else:
        holder.hand_to(made)


def _place_linear(holder: _Holder, kernels: Kernels, pieces: Iterable[tuple[Tensor, Any]]) -> None:
    (outputs, inputs), runs = holder.weight.shape, [list(run) for _, run in groupby(pieces, lambda p: _signature(p[1]))]
    edges = [0, *(int(run[0][0][0]) for run in runs[1:]), outputs]
    made = [_assembled(kernels, (edges[i + 1] - edges[i], inputs), run, edges[i]) for i, run in enumerate(runs)]
    if not made:  # all padding, or filled from another file
        holder.keep(parameter(kernels, outputs, inputs).zero_())
    elif len(made) > 1:
        holder.hand_to(SideBySide([Unquantised(kernels, each) if isinstance(each, Tensor) else each for each in made]))
    elif isinstance(made[0], Tensor):
        holder.keep(made[0])
    else:
        holder.hand_to(made[0])


def place_random_weights(model: Decoder, kernels: Kernels, scheme: Scheme, seed: int) -> None:
    """In the forms that the config declares. Weights that are not quantised are left unfilled."""
    is_hollow = kernels.device.type == "meta"
    make = Inputs(torch.device("cpu") if is_hollow else kernels.device, kernels.dtype, True, seed, hollow=is_hollow)
    make.device = kernels.device
    for holder in _holders(model, kernels, scheme):
        *_, inputs = shape = holder.weight.shape
        if form := holder.form:
            group = 0 if form.group >= inputs else form.group
            holder.hand_to(Quantised(kernels, form := form._replace(group=group), *random_weight(make, form, *shape)))
        else:
            holder.keep(parameter(kernels, *shape))


def narrow_vocabulary(model: Decoder, kernels: Kernels, dtype: torch.dtype) -> None:
    """A CPU computes in float32, in which the embeddings could outweigh all the layers. They go back to the
    checkpoint's 16 bits if that changes no value."""
    embedding, head = getattr(model, "embed_tokens", None), getattr(model, "lm_head", None)
    if not kernels.is_native or dtype.itemsize != 2 or not isinstance(embedding, Embedding):
        return
    narrowed: dict[Tensor, nn.Parameter] = {}
    for module in embedding, head:
        if module is None or not isinstance(weight := module.weight, nn.Parameter) or is_elsewhere(module, kernels):
            continue
        narrow = narrowed.setdefault(weight, nn.Parameter(weight.to(dtype), requires_grad=False))
        if not weight.is_meta and not all(map(torch.equal, weight.split(1024), map(Tensor.float, narrow.split(1024)))):
            continue
        if module is embedding:
            module.weight = narrow
            continue
        product = Quantised(kernels, Form("plain"), narrow, weight.new_ones(1, len(weight)), None)
        product.codes, module.weight = narrow, narrow  # one parameter, if they are tied
        _Holder(module, "weight", "multiply", None).hand_to(product)
