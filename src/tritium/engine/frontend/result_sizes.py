"""Limits on how much a request may ask to have in its results, all its samples and prompts together.

A *declared output* is a per-token tensor that a model offers besides its logits, such as `routed_experts`.
"""

from collections.abc import Mapping, Sequence

from tritium.batch.request import Readout
from tritium.engine.core.job import Job
from tritium.errors import InputError

MAX_LOGPROBS = 1 << 23
MAX_OUTPUTS = 1 << 29  # values of the hidden states, or of one declared output


def logprobs_per_position(readout: Readout | None) -> int:
    """Return how many logprobs each position counts for against the limit."""
    if readout is None or not readout.logprobs:
        return 0
    return max(readout.top_k + len(readout.token_ids), 1)


def check_logprobs(count: int) -> None:
    """Refuse a request that has this many logprobs in all, if that is too many."""
    if count > MAX_LOGPROBS:
        raise InputError(
            f"the request asks for {count} logprobs (positions times top_logprobs_num and token_ids_logprob, over all "
            f"its samples and prompts); the limit is {MAX_LOGPROBS}"
        )


def count_prompt_logprobs(job: Job) -> int:
    """Return how many logprobs a job's prompt gives."""
    if job.readout is None or job.readout.prompt_start is None:
        return 0
    return (len(job.prompt) - job.readout.prompt_start) * logprobs_per_position(job.readout)


def check_result_sizes(jobs: Sequence[Job], widths: Mapping[str, int]) -> None:
    """Refuse jobs whose prompts alone give too much. `widths` has the values for each token, by output.

    Generated tokens do not count here, since most outputs end long before `max_new_tokens`.
    """
    check_logprobs(sum(map(count_prompt_logprobs, jobs)))
    counts = dict.fromkeys(widths, 0)
    for job in jobs:
        if job.readout is None:
            continue
        for name in job.readout.outputs:
            counts[name] += len(job.prompt) * widths[name]
        if job.readout.hidden_states:
            counts["hidden_states"] += len(job.prompt) * widths["hidden_states"]
    for name, count in counts.items():
        if count > MAX_OUTPUTS:
            raise InputError(
                f"return_{name} asks for {count} values over all samples and prompts; the limit is {MAX_OUTPUTS}"
            )
