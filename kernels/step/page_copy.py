"""Copies whole KV cache pages between a layer's pool on the device and a pool in host memory.

host[host_ids] = pool[pool_ids]    # if to_host
pool[pool_ids] = host[host_ids]    # otherwise
"""

from collections.abc import Iterator

from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op


def _sample(make: Inputs, count: int, words: int, to_host: bool) -> Sample:
    pool = make.below(2**31 - 1, count + 3, words)
    host_of_three_layers = make.below(2**31 - 1, count + 5, 3 * words)
    host = host_of_three_layers[:, words : 2 * words]
    pool_ids = make.shuffled(len(pool))[:count]
    host_ids = make.shuffled(len(host))[:count]
    return Sample(f"{count}x{words} {'out' if to_host else 'in'}", (pool, pool_ids, host, host_ids, to_host))


def _samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(512, 8192)] if make.full_size else [(1, 8), (19, 2100)]
    for count, words in shapes:
        yield _sample(make, count, words, to_host=True)
        yield _sample(make, count, words, to_host=False)


@op(
    samples=_samples,
    cost=lambda pool, pool_ids, *_: Cost(2 * len(pool_ids) * pool[0].nbytes, 0),
    mutates=("pool", "host"),
    fake=lambda *_: None,
    key=lambda pool, *_: Key(str(pool.shape[1]), 1),
    realize=lambda make, pool, pool_ids, host, host_ids, to_host: _sample(make, len(pool_ids), pool.shape[1], to_host),
)
def copy_pages(pool: Tensor, pool_ids: Tensor, host: Tensor, host_ids: Tensor, to_host: bool) -> None:
    """Copy the rows `pool_ids` of pool [pages, words] to or from the rows `host_ids` of host [host pages, words].

    A word is an int32. The rows of `host` may be strided, and with a GPU they are in pinned memory. No row may be
    written twice.
    """
    pool_ids = pool_ids.to(pool.device)
    host_ids = host_ids.to(host.device)
    if to_host:
        host.index_put_((host_ids,), pool.index_select(0, pool_ids).to(host.device))
    else:
        pool.index_put_((pool_ids,), host.index_select(0, host_ids).to(pool.device))


@jit("count")
def _copy_pages(
    pool: tl.tensor, pool_ids: tl.tensor, host: tl.tensor, host_ids: tl.tensor, count: tl.tensor,
    host_stride: tl.tensor, WORDS: tl.constexpr, TO_HOST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The pages are cut into blocks of BLOCK words. Of n programs, each copies every n-th block."""
    blocks_per_page: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    for block in range(tl.program_id(0), count * blocks_per_page, tl.num_programs(0)):
        columns = block % blocks_per_page * BLOCK + tl.arange(0, BLOCK)
        page = block // blocks_per_page
        in_pool = pool + tl.load(pool_ids + page).to(tl.int64) * WORDS + columns
        in_host = host + tl.load(host_ids + page).to(tl.int64) * host_stride + columns
        mask = columns < WORDS
        if TO_HOST:
            tl.store(in_host, tl.load(in_pool, mask=mask), mask=mask)
        else:
            tl.store(in_pool, tl.load(in_host, mask=mask), mask=mask)


@copy_pages.implementation("triton", space=Space(programs=(16, 8, 32), BLOCK=(8192, 2048), num_warps=(16, 8)))
def _launch(pool: Tensor, pool_ids: Tensor, host: Tensor, host_ids: Tensor, to_host: bool, config: Config) -> None:
    """Launch only a few programs: the bus limits the copy, and the model's steps keep the other multiprocessors."""
    count = len(pool_ids)
    words = pool.shape[1]
    block = min(next_power_of_2(words), config["BLOCK"])
    num_programs = min(count * cdiv(words, block), config["programs"])
    launch(
        _copy_pages, (num_programs,), pool, pool_ids, host, host_ids, count, host.stride(0),
        WORDS=words, TO_HOST=to_host, BLOCK=block, num_warps=config["num_warps"],
    )  # fmt: skip
