"""Distributed inference: tensor, pipeline, data and expert parallelism.

The caller's process is the *driver*. It runs every scheduler, and holds no weights. Each device has a worker process, a
*rank*, which only executes the driver's commands. Collectives pass only between ranks.

- `launch` starts the ranks, on the first machine and on the others.
- `driver/` runs in the driver, and `rank/` in the ranks.
- `handshake`, `commands` and `plans` are the messages between the two.
"""
