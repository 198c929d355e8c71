from lehr.pipeline.launch import Launches

launches = Launches(plan.plan, on_cluster=lambda: workflow.non_local_exec)


# Every rule that runs under torchrun derives from this one.
rule pretrain:
    input:
        needs,
    output:
        "results/{stage}/manifest.json",
    log:
        "logs/{stage}.log",
    wildcard_constraints:
        stage=plan.stages("pretrain"),
    conda:
        "../envs/lehr.yaml"
    threads: launches.threads
    # Long jobs that others wait for start first. Cooldowns and scoring then fill the cores that would stand idle.
    priority: 1
    resources:
        **launches.resources(),
    params:
        arguments=launches.arguments,
    shell:
        "python -m lehr.launch torchrun {params.arguments} -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


# Decay the rate from a trunk's branch point.
use rule pretrain as cooldown with:
    wildcard_constraints:
        stage=plan.stages("cooldown"),
    priority: 0


# Train a model on, with another mixture.
use rule pretrain as phase with:
    wildcard_constraints:
        stage=plan.stages("phase"),
