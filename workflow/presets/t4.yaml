# yaml-language-server: $schema=workflow/params.schema.json
# About 100M parameters on two free 16 GB GPUs, with a small disk and a machine that may disappear at any time.
# Before you start, set `mirror`, and put a Hub token into HF_TOKEN or Kaggle's secrets. The next machine then
# resumes with the same command. `lehr smoke` checks the whole job first, at a tiny size.

runtime:
  devices: auto
  micro_batch: auto                # As many of a step's 32 sequences as fit. With 1, two GPUs take 16 passes each.
  precision: auto                  # On a T4, that is fp16 with a loss scaler.
  compile: true                    # Falls back to eager, with a warning.
  activation_checkpointing: false  # This model fits without it. A much larger one may need it.
  environment: {NCCL_P2P_DISABLE: 1, NCCL_IB_DISABLE: 1}
  mirror: null                     # Such as hf://YOUR-NAME/t4-checkpoints

sources:
  web:
    # Ready-made GPT-2 tokens of FineWeb. Your own would be "hf://datasets/OWNER/NAME/shards/*.bin", with
    # `dtype: uint16` (uint32 past 65,536 entries), and with *_val.bin as validation.
    path: "hf://datasets/kjj0/fineweb10B-gpt2/*.bin"
    kind: tokens
    tokenizer: ready

tokenizers:
  # The tokenizer that made the shards. One of your own, of 64,000 entries say, is a folder or OWNER/NAME/SUBFOLDER.
  ready: {from: openai-community/gpt2}

runs:
  t4:
    recipe: null                   # What is not written has its plain default.
    model: {layers: 8, width: 640, heads: 10, feed_forward: 1728, context: 1024, pattern: L, chunk: 256}
    optimizer: {name: adamw, lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.1, clip: 1}
    schedule: {name: cosine, warmup: 32_768_000, floor: 0}   # 1,000 steps of warm-up.
    batch_tokens: 32768
    tokens: 327_680_000            # 10,000 steps.
    shuffle_shards: 3              # Shards on disk at a time.
    eval_every: 16_384_000         # 500 steps.
    checkpoint_every: 16_384_000
    seed: 0
