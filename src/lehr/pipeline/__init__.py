"""The DAG: what to build, and where finished work is kept.

- `spec` says what a stage is, `kinds` lists the kinds of stage, and `project` says where a project keeps its files.
- `plan/` turns params.yaml into specs. `stage_status` tells which are cached, and `memory/` whether the rest will fit.
- `edits/` says what an edit will cost, and `training_path` which checkpoints are a stage's. `repeats` says how often a
  source is repeated.
- `engines` writes the plan out for Snakemake and DVC, and `workflow_files` checks that a project's copies of the
  workflow can run it. `workflow`, `launch`, `shard_jobs` and `file_targets` are what the Snakemake rules call.
- `runner` runs one stage. It finds the result in `store/`, or gives a `context` to the kind's module in `stages/`.
- `nodes` leases GPUs and starts a job on other machines, and `startup` shortens the start of a stage's process.
"""
