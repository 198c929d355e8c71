rule sft:
    """Fine-tune a model."""
    input:
        needs,
    output:
        "results/{stage}/manifest.json",
    log:
        "logs/{stage}.log",
    wildcard_constraints:
        stage=plan.stages("sft"),
    conda:
        "../envs/lehr.yaml"
    threads: plan.threads
    resources:
        gpu=plan.gpus,
    params:
        launch=plan.torchrun,
    shell:
        "torchrun {params.launch} -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"
