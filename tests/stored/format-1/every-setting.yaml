# Every setting of format 1. It stays as it is: every later release must plan it.
runtime:
  devices: 1
  accelerator: cpu
  nodes: 1
  hosts: [localhost]
  memory: 4GiB
  time: 2h
  threads: 1
  environment: {NCCL_P2P_DISABLE: 1}
  parallelism: ddp
  micro_batch: 2
  precision: fp32
  compile: false
  activation_checkpointing: true
  checkpoint_minutes: 5
  mirror: memory://mirror
  log_every: 5
  trackers: [tensorboard]
  peak_flops: 1e11
  on_code_change: keep
sources:
  notes:
    path: data/notes.jsonl
    kind: text
    format: jsonl
    encoding: utf-8
    csv_delimiter: ","
    bad_rows: skip
    exclude: ["*.bak"]
    field: text
    max_bytes: 1MB
    validation: 0.1
    split: hash
    group_by: text
    near_duplicates: 0.8
    overlap: drop
    overlap_words: 8
    job_bytes: 1GB
  ready: {path: data/ids.bin, kind: tokens, dtype: uint16, tokenizer: bytes}
  pictures: {path: data/pictures, kind: image}
  tones: {path: data/tones, kind: audio}
  clips: {path: data/clips, kind: video}
media:
  image: {size: 4, patch: 2, max_pixels: 1M}
  audio:
    {sample_rate: 8000, mels: 4, stack: 2, max_seconds: 5, objectives: [speak], codes: 4, fit_on: [tones]}
  video: {size: 4, frames: 2, seconds: 1, latent: 2, encoder: pca, max_pixels: 1M, fit_on: [clips]}
tokenizers:
  bpe:
    kind: bpe
    train_on: {notes: 1}
    sample_bytes: 1MB
    vocab_size: 280
    special_tokens: ["<|tool|>"]
    parallel: {one: data/lines.txt, other: data/lines.txt}
    parity_to: other
  bytes: {kind: bytes}
  ready: {from: results/tokenizers/bpe, eos_token: "<|endoftext|>"}
defaults:
  tokenizer: bpe
  mixture: {notes: 1}
  model: {layers: 2, width: 16, heads: 2, kv_heads: 1, feed_forward: 32, context: 32, rope_base: 1000}
  optimizer:
    name: muon
    lr: 0.02
    embedding_lr: 0.1
    head_lr: 0.003
    vector_lr: 0.003
    betas: [0.8, 0.95]
    weight_decay: 0.01
    clip: 1
    momentum: 0.9
    nesterov: false
    orthogonal_steps: 3
    normalize_rows: false
    balance_rate: 0.05
    votes: sign
    vote_gain: 8
    threshold: 3
    backend: torch
  schedule: {name: wsd, warmup: 128, decay: 0.5, shape: sqrt, floor: 0.1}
  guards: {max_loss: 9, after: 256, window: 20, max_skipped: 2}
  tokens: 1024
  batch_tokens: 64
  short_context: null
  seed: 1
  data_seed: 2
  shuffle_shards: 3
  branch_points: [256]
  checkpoint_every: 512
  snapshot_every: [{every: 128, until: 512}, {every: 256}]
  keep_snapshots: 4
  eval_every: 512
  eval_tokens: 256
  runtime: {threads: 1}
runs:
  plain:
    model: {qk_norm: false, tied_embeddings: true}
    short_context: {context: 16, until: 0.5}
  exotic:
    tokenizer: bytes
    mixture: {ready: 1}
    tokens: 2x
    model:
      pattern: AWSLN
      window: 8
      modes: 4
      chunk: 8
      experts: 4
      active_experts: 2
      expert_width: 8
      expert_passes: 2
      codebook: 8
      codes: 2
      weights: ternary
      group: 16
cooldowns:
  early: {from: plain, at: 256, tokens: 128, shape: cosine, floor: 0, keep_optimizer: false, runtime: {threads: 1}}
phases:
  senses: {from: plain, mixture: {pictures: 1, tones: 1, clips: 1}, context: 32, freeze: [embed], branch_points: []}
pretrained:
  stored: {from: results/models/plain, revision: null, runtime: {threads: 1}}
sft:
  tuned:
    from: plain
    pairs: data/pairs.jsonl
    format: jsonl
    encoding: utf-8
    csv_delimiter: ","
    bad_rows: stop
    limit: 100
    prompt: "{prompt}"
    completion: "{completion}"
    messages: null
    chat: true
    system: Be brief.
    chat_template: "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    bos: false
    max_length: 32
    validation: 0.2
    method: lora
    rank: 2
    alpha: 4
    dropout: 0.1
    targets: [qkv]
    adapt_embeddings: false
    moments: fp32
    lr: 1e-3
    betas: [0.9, 0.99]
    weight_decay: 0.01
    clip: 1
    warmup: 2
    floor: 0
    epochs: 1.5
    batch_examples: 4
    stop_after: 4
    packing: false
    eval_every: 2
    eval_examples: 4
    checkpoint_every: 2
    snapshot_every: 2
    keep_snapshots: 2
    require_kernels: false
    guards: {max_loss: 9}
    seed: 1
    runtime: {threads: 1}
evals:
  text:
    task: text
    path: data/notes.jsonl
    format: jsonl
    encoding: utf-8
    csv_delimiter: ","
    bad_rows: skip
    field: text
    limit: 5
    models: [plain]
    stride: 16
  parallel: {task: parallel, languages: {one: data/lines.txt, other: data/lines.txt}}
  last: {task: last_word, path: data/notes.jsonl, boundary: true}
  choice:
    task: choice
    path: data/pairs.jsonl
    prompt: "{prompt}"
    choices: ["{completion}", "{prompt}"]
    labels: data/labels.txt
    first_label: 1
    answer_is: number
    separator: ""
    shots: 1
  generate:
    task: generate
    path: data/pairs.jsonl
    prompt: "{prompt}"
    answer: "{completion}"
    max_tokens: 8
    stop: ["."]
    pattern: '\w+'
    ignore: "[,.]"
exports:
  tuned: {from: tuned, formats: [hf, gguf, adapter], at: step-2, dtype: bf16, license: mit}
report:
  metric: text
  parameters: non_embedding
  may_vary: [optimizer.lr]
  tokens_per_parameter: 10
  references:
    elsewhere: {parameters: 1M, tokens: 20M, bpb: 2, note: made up}
  validation_bytes: 10kB
  context: 32
  prompts: [The fox]
  sample_tokens: 4
