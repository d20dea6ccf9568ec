"""Chooses the planners that wrap a replica's scheduler, and how many of its steps may be in flight."""

from collections.abc import Callable

from tritium.batch.micro_batches import PipelinePlanner, PlanStep, SplitPrefillPlanner
from tritium.batch.request import Plan
from tritium.batch.scheduler import Scheduler
from tritium.batch.speculative.passes import PassPlanner
from tritium.engine.config.options import Options
from tritium.engine.core.replica import Planner
from tritium.engine.worker.interface import MAX_IN_FLIGHT
from tritium.models.model import Model


def choose_planner(options: Options, scheduler: Scheduler, model: Model) -> Planner:
    """Return the scheduler's own planner, wrapped in those that cut its steps by rows, by layers or into passes."""
    # The canary compares the cache with one step's reads, so no later step may have run.
    is_serial = options.disable_overlap_schedule or options.enable_kv_canary
    depth = 1 if is_serial else MAX_IN_FLIGHT + options.pp_size - 1

    plan_step: PlanStep = scheduler.plan
    if options.pp_size > 1:
        plan_step = PipelinePlanner(scheduler, options.pp_size)
    plan: Callable[[], Plan | None] = plan_step
    if options.enable_pdmux:
        plan = SplitPrefillPlanner(scheduler, plan_step, model.num_layers)
    if scheduler.draft_policy:
        plan = PassPlanner(plan)
    return Planner(plan, depth, plans_ahead=options.pp_size == 1)
