"""Trains every combination of some settings, with several seeds.

`grid` expands the command line into runs, and `packing` shares the host among them. `runner` starts each as an
`attempt` when a slot comes free, and `progress` shows how far they are.
"""
