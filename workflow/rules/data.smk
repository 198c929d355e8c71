rule source:
    """Read a source, and split it by the hashes of its documents."""
    input:
        needs,
    output:
        "results/{stage}/manifest.json",
    log:
        "logs/{stage}.log",
    wildcard_constraints:
        stage=plan.stages("source"),
    conda:
        "../envs/lehr.yaml"
    threads: workflow.cores
    shell:
        "python -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


rule tokenizer_gate:
    """Record the sources that a tokenizer trains on."""
    input:
        needs,
    output:
        "results/{stage}/manifest.json",
    log:
        "logs/{stage}.log",
    wildcard_constraints:
        stage=plan.stages("tokenizer_gate"),
    conda:
        "../envs/lehr.yaml"
    shell:
        "python -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


# Train or fetch a tokenizer.
use rule source as tokenizer with:
    wildcard_constraints:
        stage=plan.stages("tokenizer"),


# Tokenise a source.
use rule source as shards with:
    wildcard_constraints:
        stage=plan.stages("shards"),


# Record the shards of a model's mixture.
use rule tokenizer_gate as mixture_gate with:
    wildcard_constraints:
        stage=plan.stages("mixture_gate"),
