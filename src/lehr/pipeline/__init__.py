"""The DAG: what to build, and where finished work is kept.

- `spec` says what a stage is, `kinds` lists the kinds of stage, and `project` says where a project keeps its files.
- `plan/` turns params.yaml into specs, and `stage_status` tells which are cached. For the rest, `changes` names the
  edit, and `forecast` says from which step a model will go on. `training_path` knows which checkpoints are a stage's.
- `workload` says what a stage does with a model and what memory that takes, and `memory_limits` whether it will fit.
- `engines` writes the plan out for Snakemake and DVC, and `dvc_file` writes dvc.yaml. `workflow`, `launch`,
  `shard_jobs` and `file_targets` are what the Snakemake rules call. `data_requests` sizes the jobs that work on text.
- `runner` runs one stage. It finds the result in `store/`, or gives a `context` to the kind's module in `stages/`.
- `nodes` leases GPUs, and starts a job on other machines.
"""
