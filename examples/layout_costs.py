"""A model of a decode step's time under each layout. It is arithmetic, not a measurement. Edit the numbers to suit.

python examples/layout_costs.py
"""

from collections.abc import Iterator
from typing import NamedTuple


class Link(NamedTuple):
    """A connection between GPUs."""

    latency: float  # seconds for each collective
    bytes_per_second: float


# These are assumptions, for H100s in machines of 8.
MEMORY_BYTES = 72e9
MEMORY_BYTES_PER_SECOND = 2.5e12
FLOPS = 5e14
GPUS_PER_MACHINE = 8
WITHIN_MACHINE = Link(10e-6, 300e9)
BETWEEN_MACHINES = Link(30e-6, 40e9)

REQUESTS_PER_GPU = 32
CONTEXT_LEN = 4096
DTYPE_BYTES = 2


class Model(NamedTuple):
    """The sizes of a model."""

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
    """The sizes of tensor, pipeline, data and expert parallelism."""

    tp: int
    pp: int = 1
    groups: int = 1  # dp_size, with enable_dp_attention
    ep: int = 1
    replicas: int = 1  # dp_size, without it

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "dp": self.groups if self.groups > 1 else self.replicas, "ep": self.ep}
        text = " ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
        return f"{text}, dp attention" if self.groups > 1 else text


class Traffic(NamedTuple):
    """One rank's collectives of one kind in a step."""

    num_ranks: int  # that take part
    num_collectives: float
    bytes_sent: float


class TokenTime(NamedTuple):
    """The seconds between two tokens of one request."""

    total: float
    communication: float


MODELS = {
    "70B dense": Model(80, 8192, 64, 8, 128, 28672, 128256),
    "235B, 8 of 128 experts": Model(94, 4096, 64, 4, 128, 1536, 151936, 128, 8),
}


def traffic(model: Model, layout: Layout, tokens: float) -> Iterator[Traffic]:
    """Yield the collectives of a rank of the first pipeline stage, whose attention group decodes `tokens`."""
    tp = layout.tp
    attention_tp = layout.tp // layout.groups
    layers = model.layers / layout.pp
    hidden_bytes = tokens * model.hidden * DTYPE_BYTES
    routing_bytes = tokens * model.top_k * 8 if model.experts > 1 else 0
    peer_fraction = (attention_tp - 1) / attention_tp

    # An all-reduce follows the embedding and each attention block.
    if attention_tp > 1:
        yield Traffic(attention_tp, layers + 1, (layers + 1) * 2 * hidden_bytes * peer_fraction)

    # MLPs and experts gather the tokens of all groups and scatter the results, or need only an all-reduce.
    if layout.groups > 1 or layout.ep > 1:
        collectives_per_layer = 3 if routing_bytes else 2
        bytes_per_layer = (2 * hidden_bytes + routing_bytes) * (tp - 1) / attention_tp
        yield Traffic(tp, layers * collectives_per_layer, layers * bytes_per_layer)
        if attention_tp > 1:
            yield Traffic(attention_tp, layers, layers * hidden_bytes * peer_fraction)
    elif tp > 1:
        yield Traffic(tp, layers, layers * 2 * hidden_bytes * (tp - 1) / tp)

    # The stage sends its hidden states on, or the ranks exchange logits and sampled tokens.
    if layout.pp > 1:
        yield Traffic(tp * layout.pp, 2, 2 * hidden_bytes)
    elif attention_tp > 1:
        yield Traffic(attention_tp, 2, tokens * (model.vocab * DTYPE_BYTES * peer_fraction + 4))


def token_time(model: Model, layout: Layout, requests: int) -> TokenTime | None:
    """Return the time for one token of each request, or None if the weights and the KV cache do not fit."""
    attention_tp = layout.tp // layout.groups
    layers = model.layers / layout.pp
    tokens = requests / (layout.replicas * layout.groups * layout.pp)
    kv_heads = max(model.kv_heads / attention_tp, 1)

    # What one rank holds, in numbers.
    attention_size = layers * 2 * model.hidden * model.head_dim * (model.heads / attention_tp + kv_heads)
    expert_size = layers * 3 * model.hidden * model.width / layout.tp
    embedding_size = model.vocab * model.hidden / attention_tp
    cache_size = tokens * CONTEXT_LEN * layers * 2 * kv_heads * model.head_dim
    weights_size = attention_size + model.experts * expert_size + 2 * embedding_size
    if DTYPE_BYTES * (weights_size + layout.pp * cache_size) > MEMORY_BYTES:
        return None

    chance_of_idle_expert = (1 - model.top_k / model.experts) ** (tokens * layout.groups)
    active_experts = model.experts * (1 - chance_of_idle_expert)
    weight_bytes = DTYPE_BYTES * (attention_size + active_experts * expert_size + embedding_size)
    flops = 2 * tokens * (attention_size + layout.groups * model.top_k * expert_size + embedding_size)
    matmul_seconds = max(weight_bytes / MEMORY_BYTES_PER_SECOND, flops / FLOPS)
    cache_seconds = DTYPE_BYTES * cache_size / MEMORY_BYTES_PER_SECOND

    link_seconds = 0.0
    for num_ranks, num_collectives, bytes_sent in traffic(model, layout, tokens):
        link = WITHIN_MACHINE if num_ranks <= GPUS_PER_MACHINE else BETWEEN_MACHINES
        link_seconds += num_collectives * link.latency + bytes_sent / link.bytes_per_second
    return TokenTime(layout.pp * (matmul_seconds + cache_seconds + link_seconds), layout.pp * link_seconds)


def layouts(model: Model, gpus: int) -> list[Layout]:
    """Return the layouts that are worth comparing on so many GPUs."""
    candidates = [Layout(8, replicas=gpus // 8), Layout(gpus), Layout(8, pp=gpus // 8)]
    if model.experts > 1:  # attention groups with one rank for each KV head keep one copy of the cache
        candidates += [Layout(tp, pp=gpus // tp, groups=tp // model.kv_heads, ep=tp) for tp in (8, gpus)]
    return list(dict.fromkeys(candidates))


def table() -> str:
    """Return a Markdown table of the layouts that fit, fastest first for each model and number of GPUs."""
    lines = ["| Model | GPUs | Layout | ms a token | Of which communication |", "| --- | --- | --- | --- | --- |"]
    for name, model in MODELS.items():
        for gpus in 8, 16, 32, 64:
            timed_layouts = []
            for layout in layouts(model, gpus):
                if time := token_time(model, layout, gpus * REQUESTS_PER_GPU):
                    timed_layouts.append((time, layout))
            for time, layout in sorted(timed_layouts):
                share = time.communication / time.total
                lines.append(f"| {name} | {gpus} | {layout} | {time.total * 1e3:.0f} | {share:.0%} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
