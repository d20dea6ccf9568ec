"""`tritium tune` finds the fastest implementation and configuration of each op, for each of a model's shapes.

`cases` lists what to tune, and `run` takes each key through `prune`, `search` and `final`. Candidates run in a
`worker` process, which calls `trials`. `journal` and `resume` let a later run continue. `gain` and `report` sum up.
`predictions` orders a GPU's candidates by the time model. Without a GPU, `predicted_run` chooses by it alone, among the
candidates that pass `gates`. `plots` draws each key's search.
"""
