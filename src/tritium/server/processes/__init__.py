"""The server's processes: the core's, which holds the `pool`, and the frontend workers, with the state they share."""
