"""The final: the fastest candidates of the search are timed side by side with the default, and the winner is checked.

The default stays unless a finalist beats it twice, is correct at odd sizes, and keeps up with it at a long context.
"""

from statistics import median

import torch

from tritium.kernels.catalog import ops
from tritium.perf.tune import search, trials
from tritium.perf.tune.cases import Candidate, Case, Task
from tritium.perf.tune.resume import COMPLETED_VERDICTS, Outcome, Times, TrialLog, microseconds
from tritium.perf.tune.trials import REFERENCE_TIMEOUT_SECONDS, Rejected
from tritium.perf.tune.worker import Worker


class Final:
    """Chooses the winner of one task."""

    def __init__(
        self, task: Task, default: Candidate, device: torch.device, worker: Worker, trial_log: TrialLog
    ) -> None:
        self.task = task
        self.default = default
        self.device = device
        self.worker = worker
        self.trial_log = trial_log

    def run(self, times: Times) -> Outcome:
        """Return the outcome. An entrant that fails is marked in `times`, and the final starts again without it."""
        while True:
            entrants = self._entrants(times)
            suspects = entrants  # the candidates that may be to blame for a failure
            try:
                samples = self._time_together(self.task.case, entrants)
                best = search.winner(samples, [self._is_costly(entrant) for entrant in entrants])
                suspects = [entrants[best]]
                return self._confirm(entrants, samples, best)
            except Rejected as rejection:
                culprits = {suspects[0]: rejection} if len(suspects) == 1 else self._failing_alone(suspects)
                if not culprits:
                    raise
                for candidate, failure in culprits.items():
                    times[candidate] = None
                    self.trial_log.record_rejection(self.task, candidate, failure)

    def _entrants(self, times: Times) -> list[Candidate]:
        """Return the default, unless it gives wrong results, and then the finalists."""
        default_trial = self.trial_log.latest_trials(self.task)[self.default.id]
        verdict = default_trial["verdict"]
        if verdict not in COMPLETED_VERDICTS:  # only a wrong default gives way to whatever works
            raise Rejected(verdict, f"its default, {self.default}, {verdict}: {default_trial['reason']}")
        contenders = [self.default, *search.finalists(self.default, times)]
        entrants = [candidate for candidate in contenders if times.get(candidate)]
        if not entrants:
            raise Rejected("failed", "no candidate works")
        return entrants

    def _is_costly(self, candidate: Candidate) -> bool:
        """Return whether the candidate has a cost that the timings do not show.

        That is the memory for another layout of the weights, or another library's planning on the host.
        """
        implementations = ops[self.task.case.op].implementations
        default = implementations[self.default.implementation]
        rival = implementations[candidate.implementation]
        return rival.pack is not default.pack or rival.external != default.external

    def _confirm(self, entrants: list[Candidate], samples: list[list[float]], best: int) -> Outcome:
        """Check `entrants[best]`, which won the first timing. Return it as the winner, or else the default."""
        task = self.task
        winner = entrants[best]
        if winner == self.default:
            return _outcome(winner, samples[best], default_samples=samples[best])
        self.worker.call(REFERENCE_TIMEOUT_SECONDS, trials.check_winner, task.case, task.odd, self.device, winner)
        if entrants[0] != self.default:
            return _outcome(winner, samples[best], default_samples=None)

        # Where its memory happens to lie can favour a candidate for a whole final, so it must win in a new process too.
        self.worker.close()
        pair = [self.default, winner]
        default_samples, winner_samples = self._time_together(task.case, pair)
        wins_again = search.winner([default_samples, winner_samples], [False, self._is_costly(winner)]) == 1
        if wins_again and self._keeps_up_at_long_context(pair):
            return _outcome(winner, winner_samples, default_samples)
        return _outcome(self.default, default_samples, default_samples)

    def _keeps_up_at_long_context(self, pair: list[Candidate]) -> bool:
        long_case = self.task.long
        if long_case is None:
            return True
        default_samples, winner_samples = self._time_together(long_case, pair)
        return search.keeps_up(default_samples, winner_samples)

    def _time_together(self, case: Case, entrants: list[Candidate]) -> list[list[float]]:
        """Return each entrant's seconds in each of the interleaved rounds."""
        timeout = 4 * self.trial_log.trial_timeout * len(entrants)
        return self.worker.call(timeout, trials.time_interleaved, case, self.device, entrants)

    def _failing_alone(self, entrants: list[Candidate]) -> dict[Candidate, Rejected]:
        """Time each entrant by itself, to find out which of them made a joint timing fail."""
        failures = {}
        for entrant in entrants:
            try:
                self._time_together(self.task.case, [entrant])
            except Rejected as rejection:
                failures[entrant] = rejection
        return failures


def _outcome(winner: Candidate, winner_samples: list[float], default_samples: list[float] | None) -> Outcome:
    default_time_us = None if default_samples is None else microseconds(median(default_samples))
    return Outcome(winner.id, microseconds(median(winner_samples)), default_time_us)
