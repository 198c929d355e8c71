# yaml-language-server: $schema=workflow/params.schema.json
# A scaling study for one GPU: six sizes, each to four budgets. Three of the budgets are cooldowns off the size's
# trunk, so they cost a quarter of what runs of their own would. Then ask `lehr predict` what to train next.
# `lehr plan` gives the FLOPs, and `lehr smoke` checks the whole job first, at a tiny size.

runtime:
  devices: 1

sources:
  web: {path: "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet", max_bytes: 8GB, validation: 5MB}

tokenizers:
  bpe: {train_on: [web], vocab_size: 16384, sample_bytes: 500MB}

defaults:
  model: {context: 1024}
  recipe: scaled         # The batch, the learning rate and the weight decay, by each run's size.
  schedule: {warmup: 5M, decay: 0.25}
  tokens: 1.6B
  branch_points: [150M, 300M, 600M]
  seed: 0

runs:
  w192: {model: {layers: 3, width: 192}}
  w256: {model: {layers: 4, width: 256}}
  w320: {model: {layers: 5, width: 320}}
  w384: {model: {layers: 6, width: 384}}
  w512: {model: {layers: 8, width: 512}}
  w640: {model: {layers: 10, width: 640}}

cooldowns:
  w192-200M: {from: w192, at: 150M, tokens: 50M}
  w192-400M: {from: w192, at: 300M, tokens: 100M}
  w192-800M: {from: w192, at: 600M, tokens: 200M}
  w256-200M: {from: w256, at: 150M, tokens: 50M}
  w256-400M: {from: w256, at: 300M, tokens: 100M}
  w256-800M: {from: w256, at: 600M, tokens: 200M}
  w320-200M: {from: w320, at: 150M, tokens: 50M}
  w320-400M: {from: w320, at: 300M, tokens: 100M}
  w320-800M: {from: w320, at: 600M, tokens: 200M}
  w384-200M: {from: w384, at: 150M, tokens: 50M}
  w384-400M: {from: w384, at: 300M, tokens: 100M}
  w384-800M: {from: w384, at: 600M, tokens: 200M}
  w512-200M: {from: w512, at: 150M, tokens: 50M}
  w512-400M: {from: w512, at: 300M, tokens: 100M}
  w512-800M: {from: w512, at: 600M, tokens: 200M}
  w640-200M: {from: w640, at: 150M, tokens: 50M}
  w640-400M: {from: w640, at: 300M, tokens: 100M}
  w640-800M: {from: w640, at: 600M, tokens: 200M}
