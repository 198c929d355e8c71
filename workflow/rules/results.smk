rule evaluate:
    """Score a model."""
    input:
        needs,
    output:
        "results/{stage}/manifest.json",
    log:
        "logs/{stage}.log",
    wildcard_constraints:
        stage=plan.stages("evaluate"),
    conda:
        "../envs/lehr.yaml"
    threads: plan.threads
    resources:
        gpu=plan.gpus,
    params:
        launch=plan.torchrun,
    shell:
        "torchrun {params.launch} -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


rule report:
    """Write the summary, the tables and the dashboard."""
    input:
        needs,
    output:
        "results/manifest.json",
    log:
        "logs/report.log",
    conda:
        "../envs/lehr.yaml"
    shell:
        "python -m lehr.stage report > {log} 2>&1 || (cat {log} >&2; exit 1)"
