"""A rank's side of distributed inference. `node` forks a `worker` for each rank, whose `executor` runs the commands."""
