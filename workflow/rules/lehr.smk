# lehr's rules. A project's Snakefile includes this file from the installed lehr, or a copy from `lehr init --copy-rules`.
from pathlib import Path

from snakemake.utils import min_version

from lehr.pipeline import file_targets, shard_jobs
from lehr.pipeline.kinds import RULES
from lehr.pipeline.launch import Launches
from lehr.pipeline.workflow import Workflow

min_version("9.10")

# There is no `configfile:`, which would read YAML 1.1, where 3e-4 is a string. `--config` still overrides params.yaml.
plan = Workflow(config, workflow.is_main_process)
needs = plan.inputs(ancient)
earlier_jobs = shard_jobs.marks(plan.standings)
launches = Launches(plan.plan, on_cluster=lambda: workflow.non_local_exec)
all_cores = workflow.resource_settings.cores or 1  # `--dag` and the like run without `--cores`.
conda_environment = Path(workflow.basedir, "workflow", "envs", "lehr.yaml")


onstart:
    plan.claim()


onsuccess:
    plan.conclude()


# Each row of RULES, in lehr/pipeline/kinds.py, gives one rule, in one of these two forms.
for row in RULES.values():
    if row.takes == "torchrun":

        rule:
            name:
                row.name
            input:
                needs,
                earlier_jobs,
            output:
                "results/{stage}/manifest.json",
            log:
                "logs/{stage}.log",
            wildcard_constraints:
                stage=plan.stages(row.name),
            conda:
                conda_environment
            threads: launches.threads
            priority: row.priority
            resources:
                **launches.resources(),
            params:
                arguments=launches.arguments,
            shell:
                "python -m lehr.launch torchrun {params.arguments} -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"

    else:
        # Of the two variables in the command, lehr reads the first, and the tokenizers library the second.
        rule:
            name:
                row.name
            input:
                needs,
                earlier_jobs,
            output:
                "results/{stage}/manifest.json",
            log:
                "logs/{stage}.log",
            wildcard_constraints:
                stage=plan.stages(row.name),
            conda:
                conda_environment
            threads: launches.data_threads(all_cores) if row.takes == "all cores" else 1
            priority: row.priority
            resources:
                **launches.planned_resources(row.name),
            shell:
                "LEHR_CORES={threads} RAYON_NUM_THREADS={threads} "
                "python -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


rule shard_job:
    """Read, deduplicate, search or tokenise one share of a large source, for a stage to collect."""
    input:
        needs,
        earlier_jobs,
    output:
        temp(touch(shard_jobs.MARK)),
    log:
        "logs/{stage}.{job}-of-{jobs}.log",
    wildcard_constraints:
        stage=plan.any_stage(),
    conda:
        conda_environment
    threads: launches.data_threads(all_cores)
    priority: RULES["shards"].priority
    resources:
        mem_mb=launches.megabytes,
        runtime=launches.minutes,
    shell:
        "LEHR_CORES={threads} RAYON_NUM_THREADS={threads} "
        "python -m lehr.pipeline.shard_jobs {wildcards.stage} {wildcards.job} {wildcards.jobs} 2>&1 | tee -ia {log}"


rule report:
    """Write the summary, the tables and the dashboard."""
    input:
        needs,
    output:
        "results/manifest.json",
    log:
        "logs/report.log",
    conda:
        conda_environment
    shell:
        "python -m lehr.stage report > {log} 2>&1 || (cat {log} >&2; exit 1)"


rule report_file:
    """Let a file of the report, such as results/dashboard.html, be a target."""
    input:
        plan.own_manifest(ancient),
    output:
        "results/{file}",
    log:
        "logs/targets/{file}.log",
    wildcard_constraints:
        file=file_targets.REPORT_FILES,
    localrule: True
    conda:
        conda_environment
    shell:
        "python -m lehr.pipeline.file_targets report {wildcards.file} 2>&1 | tee {log}"


rule stage_file:
    """Let a stage's main files, such as model.safetensors and model.gguf, be targets."""
    input:
        plan.own_manifest(ancient),
    output:
        "results/{stage}/{file}",
    log:
        "logs/targets/{stage}/{file}.log",
    wildcard_constraints:
        stage=plan.any_stage(),
        file=file_targets.STAGE_FILES,
    localrule: True
    conda:
        conda_environment
    shell:
        "python -m lehr.pipeline.file_targets {wildcards.stage} {wildcards.file:q} 2>&1 | tee {log}"


plan.describe(workflow.rules)
