"""What several stage kinds use.

- `inputs` opens what a stage reads: outside files, shards and validation sets.
- `trainer` builds and runs the `Job` of every stage that trains.
- `contamination` keeps held-out text out of a mixture, and `training_data` finds what an evaluation's model has seen.
"""
