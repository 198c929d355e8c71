# `snakemake --profile profiles/slurm` submits each stage as a Slurm job, on top of profiles/default.
# A model's nodes, GPUs, memory and time come from its `runtime` block in params.yaml. See docs/clusters.md.
executor: slurm
jobs: 32
retries: 10              # A job that meets its time limit saves a checkpoint, and its retry goes on from there.
latency-wait: 60         # Shared file systems can be slow to show another node's files.
cores: 64                # The most that one job asks for. Keep it within a node's.
default-resources:       # For the report, and the time of other small stages. The plan knows what the rest need.
  mem_mb: 8000
  runtime: 240
  # slurm_account: my-account
  # slurm_partition: my-partition
