"""Says where each rank is in a distributed engine, and which ranks this process starts.

A *site* is one process that the user starts: a machine of `nnodes`, or a process of torchrun.
"""

import os
import re
import sys
from typing import NamedTuple

from tritium.engine.config.options import Options
from tritium.errors import InputError


class Site(NamedTuple):
    """One of the processes that users start: a machine of `nnodes`, or a process of torchrun.

    Every site starts the same number of ranks.
    """

    number: int
    total: int
    local_number: int = 0  # among the sites on its machine
    num_on_machine: int = 1
    by_torchrun: bool = False

    @staticmethod
    def of_torchrun() -> "Site":
        """Return this process's site from the variables that torchrun sets."""
        return Site(
            number=int(os.environ["RANK"]),
            total=int(os.environ["WORLD_SIZE"]),
            local_number=int(os.environ["LOCAL_RANK"]),
            num_on_machine=int(os.environ["LOCAL_WORLD_SIZE"]),
            by_torchrun=True,
        )


class Layout(NamedTuple):
    """How an engine's ranks are grouped. They are numbered by replica, then by pipeline stage, then by attention group.

    An attention group is the ranks that split the attention heads of the same requests. It is the whole stage, unless
    `enable_dp_attention` divides that into `dp_size` groups.
    """

    replicas: int
    stages: int
    stage_size: int  # in ranks
    attention_size: int  # in ranks
    site: Site

    @staticmethod
    def of(options: Options) -> "Layout":
        """Return the layout that these options ask for."""
        num_replicas = 1 if options.enable_dp_attention else options.dp_size
        num_attention_groups = options.dp_size if options.enable_dp_attention else 1
        num_ranks = num_replicas * options.pp_size * options.tp_size
        if num_ranks > 1 and not options.dist_init_addr and "TORCHELASTIC_RUN_ID" in os.environ:
            site = Site.of_torchrun()
        else:
            site = Site(options.node_rank, options.nnodes)
        return Layout(num_replicas, options.pp_size, options.tp_size, options.tp_size // num_attention_groups, site)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.replicas * self.replica_size

    @property
    def replica_size(self) -> int:
        return self.stages * self.stage_size

    @property
    def own_ranks(self) -> range:
        """The ranks that this process starts."""
        num_ranks = self.size // self.site.total
        return range(self.site.number * num_ranks, (self.site.number + 1) * num_ranks)

    @property
    def ranks_on_a_machine(self) -> int:
        return len(self.own_ranks) * self.site.num_on_machine

    @property
    def threads(self) -> int:
        """The CPU threads of each rank, unless OMP_NUM_THREADS says otherwise."""
        num_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return max(num_cores // self.ranks_on_a_machine, 1)

    def ranks_by_scheduler(self) -> list[list[list[int]]]:
        """Return, for each replica and each of its attention groups, the ranks that one scheduler drives.

        Each such list is one attention group in every pipeline stage.
        """
        replicas = []
        for replica_start in range(0, self.size, self.replica_size):
            group_starts = range(replica_start, replica_start + self.stage_size, self.attention_size)
            replicas.append([self._attention_group_in_every_stage(start) for start in group_starts])
        return replicas

    def groups(self, rank: int) -> dict[str, range]:
        """Return the members of each process group that a rank is in."""
        replica_start = rank - rank % self.replica_size
        stage_start = rank - rank % self.stage_size
        attention_start = rank - rank % self.attention_size
        pipeline_start = replica_start + rank % self.stage_size
        return {
            "world": range(self.size),
            "stage": range(stage_start, stage_start + self.stage_size),
            "attention": range(attention_start, attention_start + self.attention_size),
            "pipeline": range(pipeline_start, pipeline_start + self.replica_size, self.stage_size),
        }

    def _attention_group_in_every_stage(self, first_rank: int) -> list[int]:
        ranks: list[int] = []
        for stage in range(self.stages):
            start = first_rank + stage * self.stage_size
            ranks += range(start, start + self.attention_size)
        return ranks


def parse_address(text: str) -> tuple[str, int]:
    """Return the host and the port of `dist_init_addr`. An IPv6 address stands in brackets."""
    pattern = r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]{1,253})):(?P<port>\d{1,5})"
    match = re.fullmatch(pattern, text.removeprefix("tcp://"))
    if not match or int(match["port"]) > 65535:
        raise InputError(f"dist_init_addr must be HOST:PORT, got {text[:80]!r}")
    return match["ipv6"] or match["name"], int(match["port"])
