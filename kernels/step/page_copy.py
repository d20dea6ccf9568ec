"""Whole pages between a layer's pool and the host's."""

from collections.abc import Iterator

from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op


def _sample(make: Inputs, count: int, words: int, to_host: bool) -> Sample:
    pool, host = make.below(2**31 - 1, count + 3, words), make.below(2**31 - 1, count + 5, 3 * words)
    ids = (make.shuffled(len(each))[:count] for each in (pool, host))
    args = pool, next(ids), host[:, words : 2 * words], next(ids), to_host
    return Sample(f"{count}x{words} {'out' if to_host else 'in'}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    for count, words in [(512, 8192)] if make.full_size else [(1, 8), (19, 2100)]:
        yield from (_sample(make, count, words, to_host) for to_host in (True, False))


@op(
    samples=_samples,
    cost=lambda pool, pool_ids, *_: Cost(2 * len(pool_ids) * pool[0].nbytes, 0),
    mutates=("pool", "host"),
    fake=lambda *_: None,
    key=lambda pool, *_: Key(str(pool.shape[1]), 1),
    realize=lambda make, pool, pool_ids, host, host_ids, to_host: _sample(make, len(pool_ids), pool.shape[1], to_host),
)
def copy_pages(pool: Tensor, pool_ids: Tensor, host: Tensor, host_ids: Tensor, to_host: bool) -> None:
    """Copy the rows `pool_ids` of pool [pages, words] to or from the rows `host_ids` of host [other pages, words].

    Rows of `host` may lie apart, and beside a GPU they are in pinned memory. No row is written twice.
    """
    pairs = (pool, pool_ids.to(pool.device)), (host, host_ids.to(host.device))
    (source, source_ids), (target, target_ids) = pairs if to_host else pairs[::-1]
    target.index_put_((target_ids,), source.index_select(0, source_ids).to(target.device))


@jit("count")
def _copy_pages(
    pool: tl.tensor, pool_ids: tl.tensor, host: tl.tensor, host_ids: tl.tensor, count: tl.tensor,
    host_stride: tl.tensor, WORDS: tl.constexpr, TO_HOST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    for part in range(tl.program_id(0), count * blocks, tl.num_programs(0)):
        columns = part % blocks * BLOCK + tl.arange(0, BLOCK)
        near = pool + tl.load(pool_ids + part // blocks).to(tl.int64) * WORDS + columns
        far = host + tl.load(host_ids + part // blocks).to(tl.int64) * host_stride + columns
        if TO_HOST:
            tl.store(far, tl.load(near, mask=columns < WORDS), mask=columns < WORDS)
        else:
            tl.store(near, tl.load(far, mask=columns < WORDS), mask=columns < WORDS)


# The bus bounds it, so a few programs are enough, and steps keep the other multiprocessors.
@copy_pages.implementation("triton", space=Space(programs=(16, 8, 32), BLOCK=(8192, 2048), num_warps=(16, 8)))
def _launch(pool: Tensor, pool_ids: Tensor, host: Tensor, host_ids: Tensor, to_host: bool, config: Config) -> None:
    count, words = len(pool_ids), pool.shape[1]
    block = min(next_power_of_2(words), config["BLOCK"])
    launch(
        _copy_pages, (min(count * cdiv(words, block), config["programs"]),), pool, pool_ids, host, host_ids, count,
        host.stride(0), WORDS=words, TO_HOST=to_host, BLOCK=block, num_warps=config["num_warps"],
    )  # fmt: skip
