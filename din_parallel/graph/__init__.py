"""Turns one run of a graph into a plan that N ranks execute. No sessions and no MPI.

`subgraph` finds the ops of the run, `shapes` says where the batch is in each tensor, `partition`
chooses how ranks hold each tensor, and `rewrite` writes the plan. `planner` ties them together.
"""
