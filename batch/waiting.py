"""The queue of requests that wait for a row, which is fair between callers."""

from collections import Counter, OrderedDict

from tritium.batch.request import Request


class WaitingQueue:
    """Requests wait in groups, one for each call. The next comes from the group that has the fewest rows.

    Among equals the oldest group goes first, and a group keeps its own order. So calls of one request each are served
    as they came, and a call with a thousand samples does not keep a later one waiting behind them all.
    """

    def __init__(self) -> None:
        # The waiting requests of each `Request.group`. The inner dictionaries serve as ordered sets.
        self.groups: OrderedDict[object, OrderedDict[Request, None]] = OrderedDict()
        self.num_running: Counter[object] = Counter()  # by group

    def add(self, request: Request) -> None:
        """Put a request at the end of its group."""
        if request.group not in self.groups:
            self.groups[request.group] = OrderedDict()
        self.groups[request.group][request] = None

    def add_first(self, request: Request) -> None:
        """Put a retracted request at the head of its group, and that group at the head of the queue."""
        self.add(request)
        self.groups.move_to_end(request.group, last=False)
        self.groups[request.group].move_to_end(request, last=False)

    def discard(self, request: Request) -> None:
        """Take a request out of the queue, if it is there."""
        if request.group in self.groups:
            self.groups[request.group].pop(request, None)
            if not self.groups[request.group]:
                del self.groups[request.group]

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
        """Return the group with the most rows, if it has several while a waiting group has none."""
        has_one_row_each = len(self.num_running) == self.num_running.total()
        if has_one_row_each or self.first().group in self.num_running:
            return None
        return max(self.num_running, key=self.num_running.__getitem__)
