rule pretrain:
    """Train a model from scratch."""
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
    threads: plan.threads
    resources:
        gpu=plan.gpus,
    params:
        launch=plan.torchrun,
    shell:
        "torchrun {params.launch} -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


rule cooldown:
    """Decay the rate from a trunk's branch point."""
    input:
        needs,
    output:
        "results/{stage}/manifest.json",
    log:
        "logs/{stage}.log",
    wildcard_constraints:
        stage=plan.stages("cooldown"),
    conda:
        "../envs/lehr.yaml"
    threads: plan.threads
    resources:
        gpu=plan.gpus,
    params:
        launch=plan.torchrun,
    shell:
        "torchrun {params.launch} -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


rule phase:
    """Train a model on, with another mixture."""
    input:
        needs,
    output:
        "results/{stage}/manifest.json",
    log:
        "logs/{stage}.log",
    wildcard_constraints:
        stage=plan.stages("phase"),
    conda:
        "../envs/lehr.yaml"
    threads: plan.threads
    resources:
        gpu=plan.gpus,
    params:
        launch=plan.torchrun,
    shell:
        "torchrun {params.launch} -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"
