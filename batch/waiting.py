"""The queue of requests that wait for a row. It orders them by priority, then fairly between callers, then by age.

A *group* is the requests of one call: one `generate` or one HTTP request, with all its prompts and samples.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator

from tritium.batch.request import Request

# The waiting requests of each `Request.group`. The inner dictionaries serve as ordered sets.
Groups = OrderedDict[object, OrderedDict[Request, None]]


class WaitingQueue:
    """The next request has the highest priority, and comes from the group that has the fewest rows.

    Among equals the oldest group goes first, and a group keeps its own order. So calls of one request each are served
    as they came, and a call with a thousand samples does not keep a later one waiting behind them all.
    """

    def __init__(self) -> None:
        self.by_priority: dict[int, Groups] = {}
        self.priorities: list[int] = []  # those that wait, in ascending order
        self.groups: Groups = OrderedDict()  # of the highest priority, so it is empty only if nothing waits
        self.num_running: Counter[object] = Counter()  # by group

    def __iter__(self) -> Iterator[Request]:
        """Yield the waiting requests from the highest priority to the lowest."""
        for priority in reversed(self.priorities):
            for requests in self.by_priority[priority].values():
                yield from requests

    def add(self, request: Request) -> None:
        """Put a request at the end of its group."""
        if request.priority not in self.by_priority:
            self.by_priority[request.priority] = OrderedDict()
            insort(self.priorities, request.priority)
            self.groups = self.by_priority[self.priorities[-1]]
        groups = self.by_priority[request.priority]
        if request.group not in groups:
            groups[request.group] = OrderedDict()
        groups[request.group][request] = None

    def add_first(self, request: Request) -> None:
        """Put a retracted request at the head of its group, and that group ahead of the others of its priority."""
        self.add(request)
        groups = self.by_priority[request.priority]
        groups.move_to_end(request.group, last=False)
        groups[request.group].move_to_end(request, last=False)

    def discard(self, request: Request) -> None:
        """Take a request out of the queue, if it is there."""
        if request.priority not in self.by_priority:
            return
        groups = self.by_priority[request.priority]
        if request.group not in groups:
            return
        groups[request.group].pop(request, None)
        if not groups[request.group]:
            del groups[request.group]
        if not groups:
            del self.by_priority[request.priority]
            del self.priorities[bisect_left(self.priorities, request.priority)]
            if self.priorities:
                self.groups = self.by_priority[self.priorities[-1]]

    def first(self) -> Request:
        """Return the request that is next to start. The queue must not be empty."""
        for group in self.groups:
            if group not in self.num_running:
                break
        else:
            group = min(self.groups, key=self.num_running.__getitem__)
        return next(iter(self.groups[group]))

    def start(self, request: Request) -> None:
        """Take out a request that has been given a row."""
        self.discard(request)
        self.num_running[request.group] += 1

    def stop(self, request: Request) -> None:
        """Note that a request has left its row."""
        self.num_running[request.group] -= 1
        if not self.num_running[request.group]:
            del self.num_running[request.group]

    def group_to_retract(self) -> object | None:
        """Return the group with the most rows, if it has several while a group that is next to start has none."""
        has_one_row_each = len(self.num_running) == self.num_running.total()
        if has_one_row_each or self.groups.keys() <= self.num_running.keys():
            return None
        return max(self.num_running, key=self.num_running.__getitem__)
