"""The benchmarks behind `tritium bench`, and their workloads.

The suites are `engine`, `kernels`, `host` and `serving`. `fresh_process` starts a process for each repeat, in which
`child` runs one of the `contenders`. `images`, `lora` and `restore` are workloads that need code of their own.
"""
