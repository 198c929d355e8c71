"""`lehr gpu-check`: does this GPU train as a plain CPU does, and how fast? It needs no project and no network.

`command` lays the check out in parts, and writes its file. `processes` gives each part a time limit and a process,
which runs `worker`. The checks themselves are in `paths`, `study` and `timing`.
"""
