"""Runs a call's elements on an executor.

`route` gives each batch to `batch`, which cuts it into `tasks` and sends those to one of the
`pools`. If a pool loses tasks, `recovery` finds the element that was to blame. A `ProcessPool`
needs no such search, since each of its `workers` keeps a `heartbeat` that names its element.
"""
