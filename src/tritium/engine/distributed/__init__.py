"""Many ranks. The caller's process keeps the schedulers, and each rank is a process that only executes."""
