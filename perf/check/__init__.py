"""The checks behind `tritium check`. `plan` lists them; `ops` and `engine` define them.

An op has a reference in plain torch, implementations of it, and samples, which are the arguments of test calls. An
implementation's space holds the configurations, such as block sizes, that tuning chooses from. A narrow dtype has 16
bits or fewer. Work is counted in interpreter operations, and budgets limit it.
"""
