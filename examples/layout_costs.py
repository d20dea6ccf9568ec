"""A model of a decode step's time under each layout. It is arithmetic, not a measurement. Edit the numbers to suit.

python examples/layout_costs.py
"""

from collections.abc import Iterator
from typing import NamedTuple

# Assumed, for H100s in machines of 8: what a GPU reaches, and (seconds a collective, bytes a second) of each link.
MEMORY, BANDWIDTH, FLOPS, MACHINE = 72e9, 2.5e12, 5e14, 8
INSIDE, BETWEEN = (10e-6, 300e9), (30e-6, 40e9)
REQUESTS_A_GPU, CONTEXT, BYTES = 32, 4096, 2


class Model(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    width: int  # of an MLP, or of one expert
    vocab: int
    experts: int = 1
    top_k: int = 1


class Layout(NamedTuple):
    tp: int
    pp: int = 1
    groups: int = 1  # dp_size, with enable_dp_attention
    ep: int = 1
    replicas: int = 1  # dp_size, without it

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "dp": self.groups if self.groups > 1 else self.replicas, "ep": self.ep}
        return " ".join(f"{name}={n}" for name, n in sizes.items() if n > 1) + ", dp attention" * (self.groups > 1)


MODELS = {
    "70B dense": Model(80, 8192, 64, 8, 128, 28672, 128256),
    "235B, 8 of 128 experts": Model(94, 4096, 64, 4, 128, 1536, 151936, 128, 8),
}


def traffic(model: Model, layout: Layout, tokens: float) -> Iterator[tuple[int, float, float]]:
    """(the ranks that it spans, collectives, bytes sent) of a first stage's rank, whose group decodes `tokens`."""
    tp, own, layers = layout.tp, layout.tp // layout.groups, model.layers / layout.pp
    x, routing = tokens * model.hidden * BYTES, tokens * model.top_k * 8 * (model.experts > 1)
    if own > 1:
        yield own, layers + 1, (layers + 1) * 2 * x * (own - 1) / own  # attention and the embedding
    if layout.groups > 1 or layout.ep > 1:
        yield tp, layers * (2 + bool(routing)), layers * (2 * x + routing) * (tp - 1) / own
        yield own, layers * (own > 1), layers * x * (own - 1) / own
    elif tp > 1:
        yield tp, layers, layers * 2 * x * (tp - 1) / tp
    if layout.pp > 1:
        yield tp * layout.pp, 2, 2 * x
    elif own > 1:
        yield own, 2, tokens * (model.vocab * BYTES * (own - 1) / own + 4)  # logits and samples


def seconds_a_token(model: Model, layout: Layout, requests: int) -> tuple[float, float] | None:
    """For one request, and the part of it that is communication. None if the weights and the cache do not fit."""
    own, layers = layout.tp // layout.groups, model.layers / layout.pp
    tokens, kv_heads = requests / (layout.replicas * layout.groups * layout.pp), max(model.kv_heads / own, 1)
    attention = layers * 2 * model.hidden * model.head_dim * (model.heads / own + kv_heads)
    expert, table = layers * 3 * model.hidden * model.width / layout.tp, model.vocab * model.hidden / own
    cache = tokens * CONTEXT * layers * 2 * kv_heads * model.head_dim
    if BYTES * (attention + model.experts * expert + 2 * table + layout.pp * cache) > MEMORY:
        return None
    used = model.experts * (1 - (1 - model.top_k / model.experts) ** (tokens * layout.groups))
    reading = BYTES * (attention + used * expert + table) / BANDWIDTH
    computing = 2 * tokens * (attention + layout.groups * model.top_k * expert + table) / FLOPS
    links = ((INSIDE if ranks <= MACHINE else BETWEEN, *rest) for ranks, *rest in traffic(model, layout, tokens))
    talking = sum(count * latency + size / rate for (latency, rate), count, size in links)
    return layout.pp * (max(reading, computing) + BYTES * cache / BANDWIDTH + talking), layout.pp * talking


def layouts(model: Model, gpus: int) -> list[Layout]:
    found = [Layout(8, replicas=gpus // 8), Layout(gpus), Layout(8, pp=gpus // 8)]
    if model.experts > 1:  # groups as wide as there are KV heads keep one copy of the cache
        found += [Layout(tp, gpus // tp, tp // model.kv_heads, tp) for tp in (8, gpus)]
    return list(dict.fromkeys(found))


def table() -> str:
    lines = ["| Model | GPUs | Layout | ms a token | Of which communication |", "| --- | --- | --- | --- | --- |"]
    for name, model in MODELS.items():
        for gpus in 8, 16, 32, 64:
            times = ((seconds_a_token(model, each, gpus * REQUESTS_A_GPU), each) for each in layouts(model, gpus))
            for (total, talking), layout in sorted((time, each) for time, each in times if time):
                lines.append(f"| {name} | {gpus} | {layout} | {total * 1e3:.0f} | {talking / total:.0%} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
