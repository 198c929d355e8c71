# yaml-language-server: $schema=workflow/params.schema.json
# A sub-quadratic model at 20 tokens a parameter, after FELA: three spectral layers, then one of gated linear attention.
# `lehr smoke` checks the whole job first, at a tiny size.

runtime:
  devices: auto
  micro_batch: 4
  precision: auto                  # bf16 on a GPU that has it.

sources:
  # Ready-made tokens work too: `kind: tokens, tokenizer: gpt2`, as Parquet or, with `dtype: int32`, as .bin.
  web: {path: "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet", validation: 10MB}

tokenizers:
  gpt2: {from: openai-community/gpt2}

runs:
  hybrid:
    recipe: null                   # What is not written has its plain default.
    model: {layers: 20, width: 1024, heads: 16, feed_forward: 2752, context: 8192, pattern: SSSL, modes: 256, chunk: 256}
    optimizer:
      name: muon
      lr: 0.01
      momentum: 0.95
      nesterov: false
      orthogonal_steps: 3
      normalize_rows: false
      weight_decay: 0
      betas: [0.8, 0.95]
      embedding_lr: 0.02           # These three are scaled by (width / 768)^-0.5.
      head_lr: 0.002
      vector_lr: 0.01
      clip: 1
    schedule: {name: cosine, warmup: 0.01, floor: 0.1}
    batch_tokens: 262144           # 4 sequences on each of 8 GPUs. On fewer, the batch stays the same.
    tokens: 20x
    guards: {max_loss: 6, window: 50, after: 2_621_440_000}   # From step 10,000.
    checkpoint_every: 1_310_720_000                           # 5,000 steps.
    seed: 0

evals:
  wikitext:
    task: text
    path: "hf://datasets/EleutherAI/wikitext_document_level/wikitext-103-raw-v1/*test*.parquet"
    field: page

report:
  metric: wikitext
  references:
    FELA 124M: {parameters: 124M, tokens: 2B, bpb: 1.297, note: as reported by its authors}
