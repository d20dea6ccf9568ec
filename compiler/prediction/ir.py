"""Parses the text of Triton's intermediate representation (TTIR, or Gluon's TTGIR) into a tree of operations."""

import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import prod
from typing import NamedTuple

_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)")
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(?P<results>%[^=]*) = )?"?(?P<name>[\w.]+)"?(?P<text>.*)')
_SHAPED_TYPE = re.compile(r"(?:tensor|memdesc|tensordesc)<((?:\d+x)+)(?:!tt\.ptr<)?(\w+)")


class TileType(NamedTuple):
    """The type of a tile. For a tile of pointers, `element` is the type that they point to."""

    shape: tuple[int, ...]
    element: str  # such as "bf16" or "i32"


def element_bytes(element: str) -> int:
    """Return the size of an element type such as "bf16", "i1" or "f8E4M3FN"."""
    bits = re.search(r"\d+", element)
    return max(int(bits[0]) // 8, 1) if bits else 8


@dataclass(eq=False)
class Block:
    """A straight sequence of operations. Value names are unique in the whole function."""

    label: str = ""
    arguments: list[str] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Region:
    """The body of a function, a loop, a branch or a group of specialised warps."""

    blocks: list[Block]
    num_warps: int | None = None  # of a group of specialised warps

    @property
    def arguments(self) -> list[str]:
        return self.blocks[0].arguments

    @property
    def yielded(self) -> list[str]:
        """The values that the region hands back to its operation."""
        operations = self.blocks[-1].operations
        if operations and operations[-1].name.endswith(("yield", "condition", "return")):
            return operations[-1].operands
        return []

    def walk(self) -> Iterator["Operation"]:
        """Yield every operation, those of nested regions included."""
        for block in self.blocks:
            for operation in block.operations:
                yield operation
                for region in operation.regions:
                    yield from region.walk()


@dataclass(eq=False)
class Operation:
    """One operation. `text` is the rest of its line, with the attributes and the types."""

    name: str
    results: list[str]
    operands: list[str]
    text: str
    regions: list[Region] = field(default_factory=list)

    @cached_property
    def types(self) -> list[TileType]:
        """The tile types that the line names, in order. The result's comes last."""
        matches = _SHAPED_TYPE.findall(self.text)
        return [TileType(tuple(map(int, sizes.split("x")[:-1])), element) for sizes, element in matches]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the last tile that the line names, or () if it has only scalars."""
        return self.types[-1].shape if self.types else ()

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def pointee(self) -> str:
        """The element type of the memory that the operation addresses."""
        pointer = re.search(r"!tt\.ptr<(\w+)", self.text)
        if pointer:
            return pointer[1]
        return self.types[0].element if self.types else "i8"

    def attribute(self, name: str) -> int:
        """Return an integer attribute, such as `axis`."""
        match = re.search(rf"\b{name} = (-?\d+)", self.text)
        return int(match[1]) if match else 0

    def branch_targets(self) -> list[tuple[str, list[str]]]:
        """Return the label of each block that a `cf` operation may jump to, with the values that it passes."""
        targets = []
        position = int(self.name == "cf.cond_br")
        for label, passed in re.findall(r"(\^\w+)(?:\(([^:]*):)?", self.text):
            num_passed = passed.count("%")
            targets.append((label, self.operands[position : position + num_passed]))
            position += num_passed
        return targets


def parse_kernel(text: str) -> Region:
    """Return the body of the module's public function."""
    lines = (_LOCATION.sub("", line).split("  //")[0].strip() for line in text.splitlines())
    header = next(line for line in lines if line.startswith("tt.func public"))
    body, _ = _Parser(lines).region(_VALUE.findall(header))
    return body


class _Parser:
    """Reads lines into regions, and renames values, whose printed names repeat between regions."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines
        self.scope: ChainMap[str, str] = ChainMap()
        self.numbers = count()

    def region(self, arguments: list[str]) -> tuple[Region, str]:
        """Read up to a region's closing brace. Return the region and that last line."""
        self.scope = self.scope.new_child()
        blocks = [Block(arguments=self._define(arguments))]
        for line in self.lines:
            if line.startswith("}"):
                break
            if line.startswith("^"):
                if not blocks[-1].operations:
                    blocks.pop()
                label = re.split(r"[(:]", line)[0]
                blocks.append(Block(label, self._define(_VALUE.findall(line))))
            elif line.startswith(("default", "partition")):
                partition, _ = self.region(_VALUE.findall(line))
                warps = re.search(r"num_warps\((\d+)\)", line)
                partition.num_warps = int(warps[1]) if warps else None
                blocks[-1].operations[-1].regions.append(partition)
            elif match := _OPERATION.match(line):
                blocks[-1].operations.append(self._operation(match))
        self.scope = self.scope.parents
        return Region(blocks), line

    def _operation(self, match: re.Match[str]) -> Operation:
        line = match["text"]
        names = _VALUE.findall(line)
        arguments = []
        if match["name"] in ("scf.for", "scf.while"):
            arguments = re.findall(r"(%[\w.$-]+) = ", line)
            names = [name for name in names if name not in arguments]
        operation = Operation(match["name"], [], [self.scope.get(name, name) for name in names], line)

        while line.endswith("{"):
            region, line = self.region(arguments)
            operation.regions.append(region)
            operation.text += line
            arguments = []

        for name, num_results in re.findall(r"(%[\w.$-]+)(?::(\d+))?", match["results"] or ""):
            printed = [f"{name}#{index}" for index in range(int(num_results))] if num_results else [name]
            operation.results += self._define(printed)
        return operation

    def _define(self, names: list[str]) -> list[str]:
        for name in names:
            self.scope[name] = f"{name}@{next(self.numbers)}"
        return [self.scope[name] for name in names]
