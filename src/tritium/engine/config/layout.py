"""From the options to each rank's place, and to this process's among the machines. What cannot work is refused."""

import os
import re
import sys
from typing import NamedTuple

from tritium.engine.config.options import Options
from tritium.errors import InputError


class Site(NamedTuple):
    """One of the processes that users start, each of which starts as many ranks."""

    number: int
    total: int
    place: int = 0  # among those on its machine
    neighbours: int = 1  # and how many those are
    by_torchrun: bool = False


class Layout(NamedTuple):
    """Ranks are numbered by replica, then by stage, then by attention group."""

    replicas: int
    stages: int
    width: int  # the ranks of a stage
    attention: int  # the ranks of an attention group
    site: Site

    @staticmethod
    def of(options: Options) -> "Layout":
        replicas, groups = (1, options.dp_size) if options.enable_dp_attention else (options.dp_size, 1)
        site, size = Site(options.node_rank, options.nnodes), replicas * options.pp_size * options.tp_size
        if size > 1 and not options.dist_init_addr and "TORCHELASTIC_RUN_ID" in os.environ:
            index, count, place, neighbours = (
                int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            )
            site = Site(index, count, place, neighbours, by_torchrun=True)
        return Layout(replicas, options.pp_size, options.tp_size, options.tp_size // groups, site)

    @property
    def size(self) -> int:
        return self.replicas * self.stages * self.width

    @property
    def own_ranks(self) -> range:
        each = self.size // self.site.total
        return range(self.site.number * each, (self.site.number + 1) * each)

    @property
    def ranks_on_a_machine(self) -> int:
        return len(self.own_ranks) * self.site.neighbours

    @property
    def threads(self) -> int:
        """Of each rank, unless OMP_NUM_THREADS says otherwise."""
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return max(cores // self.ranks_on_a_machine, 1)

    def teams(self) -> list[list[list[int]]]:
        """For each replica and each of its attention groups, the ranks that one scheduler drives, stage by stage."""
        replica = self.stages * self.width
        return [
            [
                [first + stage * self.width + i for stage in range(self.stages) for i in range(self.attention)]
                for first in range(start, start + self.width, self.attention)
            ]
            for start in range(0, self.size, replica)
        ]

    def groups(self, rank: int) -> dict[str, range]:
        """The members of each group that a rank is in."""
        replica = self.stages * self.width
        first = rank - rank % replica + rank % self.width
        return {
            "world": range(self.size),
            "stage": range(start := rank - rank % self.width, start + self.width),
            "attention": range(start := rank - rank % self.attention, start + self.attention),
            "pipeline": range(first, first + replica, self.width),
        }


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]{1,253})):(\d{1,5})", text.removeprefix("tcp://"))
    if not found or int(found[3]) > 65535:
        raise InputError(f"dist_init_addr must be HOST:PORT, got {text[:80]!r}")
    return found[1] or found[2], int(found[3])
