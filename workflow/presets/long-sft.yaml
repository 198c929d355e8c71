# yaml-language-server: $schema=workflow/params.schema.json
# Fine-tunes IBM's Granite 4.0 H Micro, a hybrid Mamba model of 3.2B parameters, on examples of up to 126,000 tokens.
# It needs lehr's `hf` extra, and on a GPU the Mamba kernels: pip install mamba-ssm causal-conv1d
# `lehr examples tuned` shows which tokens carry loss. `lehr smoke` takes two steps first.

runtime:
  devices: auto
  micro_batch: 1
  activation_checkpointing: true

pretrained:
  granite: {from: ibm-granite/granite-4.0-h-micro}   # sources.lock pins the commit. `revision` names another.

sft:
  tuned:
    from: granite
    pairs: "hf://datasets/Yukang/LongAlpaca-12k/*.json"   # Or your own, such as data/pairs.jsonl.
    prompt: "{instruction}"        # A record's `input`, if it has one, follows its instruction.
    completion: "{output}"
    chat: false                    # Raw text, as a server takes a completion request.
    bos: false
    max_length: 126k
    validation: 0.01
    method: lora                   # Or `full`, with lr: 1e-5. That has fp32 masters and, on a GPU, 8-bit moments.
    rank: 64
    alpha: 128
    lr: 1e-4
    betas: [0.9, 0.95]
    weight_decay: 0
    clip: 1
    warmup: 0.03
    floor: 0.1
    epochs: 1
    stop_after: null               # Stop early, in steps. Raise it later to go on along the same curve.
    batch_examples: 16
    eval_every: 50
    checkpoint_every: 25
    snapshot_every: 50
    keep_snapshots: 4

exports:
  tuned: {from: tuned, formats: [hf, adapter], dtype: bf16}   # `at: step-100` exports a snapshot.
