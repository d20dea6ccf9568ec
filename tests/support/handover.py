"""A prefill engine and a decode engine, in this process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import tritium
from support.server import until
from tritium.engine.kv_transfer.stage import PageStage

ROOMS, THREADS = count(2**62), ThreadPoolExecutor(4)


def handovers(core):
    return [replica.find_stage(PageStage).handover for replica in core.replicas]


def is_free(core):
    return core.idle and not any(handover.promised_pages for handover in handovers(core))


class Pair:
    def __init__(self, prefill, decode):
        self.engines = self.prefill, self.decode = prefill, decode
        self.address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.stats()["bootstrap_port"]}

    def room(self):
        return self.address | {"bootstrap_room": next(ROOMS)}

    def generate(self, *args, **given):
        first = THREADS.submit(self.prefill.generate, *args, **(given := self.room() | given))
        return self.decode.generate(*args, **given), first.result()

    def assert_free(self):
        for engine in self.engines:
            until(lambda: engine._loop.call(is_free).result())  # noqa: B023
            for pool in (stats := engine.stats()), stats["cache_tiers"]["host"]:
                assert pool["pages_free"] + pool["pages_cached"] == pool["pages_total"]
            exchange = engine._loop.call(lambda core: handovers(core)[0].exchange).result()
            until(lambda: not exchange.rooms and not exchange.expected)  # noqa: B023


@contextmanager
def paired(path, other=None, **more):
    options = {"device": "cpu", "page_size": 4, "max_total_tokens": 256, "chunked_prefill_size": 16} | more
    with (
        tritium.Engine(path, disaggregation_mode="prefill", disaggregation_bootstrap_port=0, **options) as prefill,
        tritium.Engine(other or path, disaggregation_mode="decode", **options) as decode,
    ):
        yield (pair := Pair(prefill, decode))
        pair.assert_free()
