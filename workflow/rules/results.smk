from lehr.pipeline import file_targets


# Score a model.
use rule pretrain as evaluate with:
    wildcard_constraints:
        stage=plan.stages("evaluate"),
    priority: 0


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


localrules:
    report_file,
    stage_file,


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
    conda:
        "../envs/lehr.yaml"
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
    conda:
        "../envs/lehr.yaml"
    shell:
        "python -m lehr.pipeline.file_targets {wildcards.stage} {wildcards.file:q} 2>&1 | tee {log}"
