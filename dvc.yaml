# lehr's pipeline, for DVC. Edit params.yaml, then run `dvc repro`, or try a change with `dvc exp run -S key=value`.
# The Snakefile is the same pipeline for Snakemake, and either engine reuses what the other built.
#
# `plan` writes one spec file a stage, and each stage depends on its own. So a change to params.yaml reruns only
# the stages whose specs it changes.
#
# `lehr init --update` renews lehr's stages here, unless you have changed one of them. You can add your own.
vars:
  # Any section may be missing from params.yaml. This file gives each a default, and says why it has such a name.
  - workflow/delete-the-empty-section-from-params.yaml
  # `src` comes first so that an experiment in a temporary copy of lehr's checkout runs that copy's code.
  - env: PYTHONPATH=src:$PYTHONPATH

stages:
  plan:
    cmd: ${env} python -m lehr.stage plan
    always_changed: true
    params:
      - params.yaml:
    outs:
      - .plan/specs
    meta:
      checksum: 10d07ba3eebdd659c857c36c2beb2ecc

  source:
    foreach: ${sources}
    do:
      cmd: ${env} python -m lehr.stage sources/${key}
      deps:
        - .plan/specs/sources/${key}.json
      outs:
        - results/sources/${key}

  tokenizer_gate:
    foreach: ${tokenizers}
    do:
      cmd: ${env} python -m lehr.stage gates/tokenizers/${key}
      deps:
        - .plan/specs/gates/tokenizers/${key}.json
        - results/sources
      outs:
        - results/gates/tokenizers/${key}

  tokenizer:
    foreach: ${tokenizers}
    do:
      cmd: ${env} python -m lehr.stage tokenizers/${key}
      deps:
        - .plan/specs/tokenizers/${key}.json
        - results/gates/tokenizers/${key}
      outs:
        - results/tokenizers/${key}

  audit:
    foreach: ${tokenizers}
    do:
      cmd: ${env} python -m lehr.stage audits/tokenizers/${key}
      deps:
        - .plan/specs/audits/tokenizers/${key}.json
        - results/tokenizers/${key}
        - results/sources
      outs:
        - results/audits/tokenizers/${key}

  shards:
    matrix:
      tokenizer: ${tokenizers}
      source: ${sources}
    cmd: ${env} python -m lehr.stage shards/${item.tokenizer}/${item.source}
    deps:
      - .plan/specs/shards/${item.tokenizer}/${item.source}.json
      - results/tokenizers/${item.tokenizer}
      - results/sources/${item.source}
    outs:
      - results/shards/${item.tokenizer}/${item.source}

  pretrained_shards:
    matrix:
      model: ${pretrained}
      source: ${sources}
    cmd: ${env} python -m lehr.stage shards/${item.model}.model/${item.source}
    deps:
      - .plan/specs/shards/${item.model}.model/${item.source}.json
      - results/models/${item.model}
      - results/sources/${item.source}
    outs:
      - results/shards/${item.model}.model/${item.source}

  codec:
    foreach:
      - audio
      - video
    do:
      cmd: ${env} python -m lehr.stage codecs/${item}
      deps:
        - .plan/specs/codecs/${item}.json
        - results/sources
      outs:
        - results/codecs/${item}

  mixture_gate:
    foreach: ${runs}
    do:
      cmd: ${env} python -m lehr.stage gates/models/${key}
      deps:
        - .plan/specs/gates/models/${key}.json
        - results/codecs
        - results/sources
        - results/tokenizers
        - results/shards
      outs:
        - results/gates/models/${key}

  phase_gate:
    foreach: ${phases}
    do:
      cmd: ${env} python -m lehr.stage gates/models/${key}
      deps:
        - .plan/specs/gates/models/${key}.json
        - results/codecs
        - results/sources
        - results/tokenizers
        - results/shards
      outs:
        - results/gates/models/${key}

  pretrain:
    foreach: ${runs}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/models/${key}.args) -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
        - results/gates/models/${key}
      outs:
        - results/models/${key}

  cooldown:
    foreach: ${cooldowns}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/models/${key}.args) -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
        - results/models/${item.from}
        - results/gates/models/${item.from}
      outs:
        - results/models/${key}

  phase:
    foreach: ${phases}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/models/${key}.args) -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
        - results/models/${item.from}
        - results/gates/models/${key}
      outs:
        - results/models/${key}

  pretrained:
    foreach: ${pretrained}
    do:
      cmd: ${env} python -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
      outs:
        - results/models/${key}

  synthetic:
    foreach: ${synthetic}
    do:
      cmd: ${env} python -m lehr.launch --with-needs torchrun $(cat .plan/launch/synthetic/${key}.args) -m lehr.stage synthetic/${key}
      deps:
        - .plan/specs/synthetic/${key}.json
        - results/sources/${item.source}
      outs:
        - results/synthetic/${key}
      always_changed: true

  sft:
    foreach: ${sft}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/models/${key}.args) -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
        - results/models/${item.from}
        - results/synthetic
      outs:
        - results/models/${key}

  dpo:
    foreach: ${dpo}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/models/${key}.args) -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
        - results/models/${item.from}
        - results/synthetic
      outs:
        - results/models/${key}

  grpo:
    foreach: ${grpo}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/models/${key}.args) -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
        - results/models/${item.from}
        - results/synthetic
      outs:
        - results/models/${key}

  distill:
    foreach: ${distill}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/models/${key}.args) -m lehr.stage models/${key}
      deps:
        - .plan/specs/models/${key}.json
        - results/models/${item.from}
        - results/synthetic
        - results/models/${item.teacher}
      outs:
        - results/models/${key}

  evaluate_run:
    foreach: ${runs}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  evaluate_cooldown:
    foreach: ${cooldowns}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  evaluate_phase:
    foreach: ${phases}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  evaluate_pretrained:
    foreach: ${pretrained}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  evaluate_sft:
    foreach: ${sft}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  evaluate_dpo:
    foreach: ${dpo}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  evaluate_grpo:
    foreach: ${grpo}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  evaluate_distill:
    foreach: ${distill}
    do:
      cmd: ${env} python -m lehr.launch torchrun $(cat .plan/launch/evals/${key}.args) -m lehr.stage evals/${key}
      deps:
        - .plan/specs/evals/${key}.json
        - results/models/${key}
        - results/sources
        - results/shards
        - results/synthetic
      outs:
        - results/evals/${key}

  export:
    foreach: ${exports}
    do:
      cmd: ${env} python -m lehr.stage exports/${key}
      deps:
        - .plan/specs/exports/${key}.json
        - results/models/${item.from}
        - results/evals/${item.from}
      outs:
        - results/exports/${key}

  report:
    cmd: ${env} python -m lehr.stage report
    deps:
      - .plan/specs/report.json
      - results/audits
      - results/codecs
      - results/evals
      - results/exports
      - results/gates
      - results/models
      - results/shards
      - results/sources
      - results/synthetic
      - results/tokenizers
    outs:
      - results/manifest.json
      - results/dashboard.html
      - results/figures
      - results/tables
      - results/summary.json:
          cache: false
      - results/metrics.json:
          cache: false
      - results/curves.csv:
          cache: false
      - results/scaling.csv:
          cache: false
      - results/scaling.md:
          cache: false
      - results/scaling.tex:
          cache: false
metrics: [results/metrics.json]

plots:
  - Training loss:
      template: workflow/plots/lines.json
      x: tokens
      y: {results/curves.csv: loss}
  - Bits per byte by compute:
      template: workflow/plots/scatter.json
      x: flops
      y: {results/scaling.csv: bpb}
