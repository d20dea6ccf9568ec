"""From the options to each rank's place, and to this process's among the machines. What cannot work is refused."""

import os
import re
import sys
from typing import TYPE_CHECKING, NamedTuple

from tritium.errors import InputError

if TYPE_CHECKING:
    from tritium.engine.config.options import Options
    from tritium.models.choice import Choice

# A feature, and what it cannot run with. A size counts once it is above 1.
_EXCLUDES = {
    "tp_size": ("enable_deterministic_inference", "enable_kv_canary"),
    "pp_size": ("speculative_algorithm", "enable_kv_canary"),
    "dp_size": ("enable_kv_canary", "disaggregation_mode"),
    "enable_two_batch_overlap": ("pp_size", "speculative_algorithm", "flashinfer"),
    "enable_pdmux": (
        "pp_size", "ep_size", "enable_dp_attention", "enable_two_batch_overlap", "speculative_algorithm", "flashinfer",
        "enable_hierarchical_cache", "disaggregation_mode", "enable_kv_canary",
    ),
}  # fmt: skip
_NEEDS = {"enable_dp_attention": "dp_size", "enable_eplb": "ep_size", "enable_two_batch_overlap": "tp_size"}
_NEEDS["enable_prefill_cp"] = "tp_size"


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
    def of(options: "Options") -> "Layout":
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


def check_layout(options: "Options") -> None:
    for name, needed in _NEEDS.items():
        if _named(options, name) and not _named(options, needed):
            raise InputError(f"{name} needs {needed} above 1")
    for name, others in _EXCLUDES.items():
        for other in others:
            if (first := _named(options, name)) and (second := _named(options, other)):
                raise InputError(f"{first} excludes {second}")
    tp, dp = options.tp_size, options.dp_size
    if options.enable_dp_attention and tp % dp:
        raise InputError(f"with enable_dp_attention, dp_size={dp} must divide tp_size={tp}: try tp_size={tp * dp}")
    if options.enable_prefill_cp and options.enable_dp_attention and tp == dp:
        raise InputError(f"enable_prefill_cp needs attention groups of several ranks: tp_size above dp_size={dp}")
    if tp % options.ep_size:
        raise InputError(f"ep_size={options.ep_size} must divide tp_size={tp}: try tp_size={options.ep_size}")
    if options.node_rank >= options.nnodes:
        raise InputError(f"node_rank={options.node_rank} must be below nnodes={options.nnodes}")
    port = parse_address(options.dist_init_addr)[1] if options.dist_init_addr else 0
    if options.nnodes > 1 and not port:
        raise InputError("nnodes needs dist_init_addr: an address of machine 0 that the others reach, and a free port")
    if (layout := Layout.of(options)).size % layout.site.total:
        what = "processes that torchrun started" if layout.site.by_torchrun else "machines (nnodes)"
        raise InputError(f"{layout.site.total} {what} cannot share the {layout.size} ranks of this layout equally")
    for name in ("dist_init_addr", "watchdog_timeout") if layout.size == 1 else ():
        if getattr(options, name) != getattr(type(options), name):
            raise InputError(f"{name} needs tp_size, pp_size or dp_size above 1")


def check_model(options: "Options", choice: "Choice") -> None:
    family, config = choice.family, choice.config
    kinds = (
        (
            choice.origin == "transformers",
            "a model that runs through transformers",
            ("tp_size", "pp_size", "enable_pdmux"),
        ),
        (family.longest_source(config), "an encoder-decoder", ("pp_size", "enable_pdmux", "enable_two_batch_overlap")),
        (family.two_way or family.two_way_span(config), "tokens that see later ones", ("enable_two_batch_overlap",)),
    )
    for is_such, kind, names in kinds:
        for name in names if is_such else ():
            if named := _named(options, name):
                raise InputError(f"{named} does not work with {kind}")


def _named(options: "Options", name: str) -> str | None:
    """As an error names it, if it is on."""
    if name == "flashinfer":
        return "attention_backend='flashinfer'" if options.attention_backend == name else None
    if type(value := getattr(options, name)) is int:
        return f"{name}={value}" if value > 1 else None
    return name if value else None
