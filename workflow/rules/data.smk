from lehr.pipeline import shard_jobs

all_cores = workflow.resource_settings.cores or 1  # `--dag` and the like run without `--cores`.


# Of the two variables in these commands, lehr reads the first, and the tokenizers library the second.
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
    threads: all_cores
    # Before any training: a job that needs every core would wait for as long as smaller ones keep starting.
    priority: 2
    shell:
        "LEHR_CORES={threads} RAYON_NUM_THREADS={threads} "
        "python -m lehr.stage {wildcards.stage} 2>&1 | tee -ia {log}"


# Record the sources that a tokenizer trains on.
use rule source as tokenizer_gate with:
    wildcard_constraints:
        stage=plan.stages("tokenizer_gate"),
    threads: 1


# Train or fetch a tokenizer.
use rule source as tokenizer with:
    wildcard_constraints:
        stage=plan.stages("tokenizer"),


# Report how well a tokenizer suits each source and language.
use rule source as audit with:
    wildcard_constraints:
        stage=plan.stages("audit"),
    threads: 1


rule shard_job:
    """Tokenise one share of a large source, for the rule below to collect."""
    input:
        needs,
    output:
        temp(touch(shard_jobs.MARK)),
    log:
        "logs/{stage}.{job}-of-{jobs}.log",
    wildcard_constraints:
        stage=plan.stages("shards"),
    conda:
        "../envs/lehr.yaml"
    threads: all_cores
    priority: 2
    shell:
        "LEHR_CORES={threads} RAYON_NUM_THREADS={threads} "
        "python -m lehr.pipeline.shard_jobs {wildcards.stage} {wildcards.job} {wildcards.jobs} 2>&1 | tee -ia {log}"


# Tokenise a source.
use rule source as shards with:
    input:
        needs,
        shard_jobs.marks(plan.standings),
    wildcard_constraints:
        stage=plan.stages("shards"),


# Fit the audio quantiser or the video encoder.
use rule source as codec with:
    wildcard_constraints:
        stage=plan.stages("codec"),
    threads: 1


# Record the shards of a model's mixture, and keep held-out text out of it.
use rule source as mixture_gate with:
    wildcard_constraints:
        stage=plan.stages("mixture_gate"),
