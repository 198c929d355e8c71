# yaml-language-server: $schema=workflow/params.schema.json
# A tokenizer × mixture study, after XScript-Pretraining: five languages alone and English with each of the others,
# under a tokenizer of hundreds of languages and one of five. Each cell is 30B tokens on about 1B parameters.
# Thirteen small runs add little to the cost, and give a law of mixtures, which advises the weights of all five.
# With one seed a cell, a difference may be luck: `lehr sweep seed=0,1,2` adds replicates.
# FLORES+ is gated, so accept its terms on the Hub and log in. `lehr smoke` checks the whole job first, at a tiny size.

runtime:
  devices: 4
  nodes: 1
  time: 24h
  trackers: []                     # [wandb] sends the log, with the realised mixture, to Weights & Biases too.

sources:
  en: {path: "hf://datasets/HuggingFaceFW/fineweb/sample/100BT/*.parquet", max_bytes: 150GB, validation: 20MB}
  de: {path: "hf://datasets/HuggingFaceFW/fineweb-2/data/deu_Latn/train/*.parquet", max_bytes: 150GB, validation: 20MB}
  fr: {path: "hf://datasets/HuggingFaceFW/fineweb-2/data/fra_Latn/train/*.parquet", max_bytes: 150GB, validation: 20MB}
  # An Arabic letter takes two bytes, so 150GB would be only about 26B tokens. That is an estimate: if this source still
  # falls short of 30B, the runs on Arabic alone read some of it twice.
  ar: {path: "hf://datasets/HuggingFaceFW/fineweb-2/data/arb_Arab/train/*.parquet", max_bytes: 250GB, validation: 20MB}
  zh: {path: "hf://datasets/HuggingFaceFW/fineweb-2/data/cmn_Hani/train/*.parquet", max_bytes: 150GB, validation: 20MB}
  world: {path: "hf://datasets/HuggingFaceFW/fineweb-2/data/*/test/*.parquet", validation: 0}

tokenizers:
  wide:
    train_on: {world: 99, en: 1}
    vocab_size: 65536
    sample_bytes: 2GB
    parallel:
      en: "hf://datasets/openlanguagedata/flores_plus/devtest/eng_Latn.jsonl"
      de: "hf://datasets/openlanguagedata/flores_plus/devtest/deu_Latn.jsonl"
      fr: "hf://datasets/openlanguagedata/flores_plus/devtest/fra_Latn.jsonl"
      ar: "hf://datasets/openlanguagedata/flores_plus/devtest/arb_Arab.jsonl"
      zh: "hf://datasets/openlanguagedata/flores_plus/devtest/cmn_Hans.jsonl"
  five:
    train_on: {en: 1, de: 1, fr: 1, ar: 1, zh: 1}
    vocab_size: 65536
    sample_bytes: 2GB
    parallel:
      en: "hf://datasets/openlanguagedata/flores_plus/devtest/eng_Latn.jsonl"
      de: "hf://datasets/openlanguagedata/flores_plus/devtest/deu_Latn.jsonl"
      fr: "hf://datasets/openlanguagedata/flores_plus/devtest/fra_Latn.jsonl"
      ar: "hf://datasets/openlanguagedata/flores_plus/devtest/arb_Arab.jsonl"
      zh: "hf://datasets/openlanguagedata/flores_plus/devtest/cmn_Hans.jsonl"

defaults:
  recipe: null                     # What is not written has its plain default.
  model: {layers: 16, width: 2048, heads: 16, feed_forward: 5632, context: 2048, qk_norm: false}
  optimizer: {name: adamw, lr: 3e-3, betas: [0.9, 0.95], weight_decay: 0.1, clip: 1}
  schedule: {name: wsd, warmup: 1B, decay: 6B, shape: sqrt, floor: 0.1}   # Or shape: linear, or cosine.
  batch_tokens: 999424             # 488 sequences, on any number of ranks.
  tokens: 30B                      # A full checkpoint is kept at 24B, where the decay starts.
  branch_points: [12B]
  snapshot_every:
    - {every: 250M, until: 2B}
    - {every: 500M, until: 5B}
    - {every: 1B, until: 15B}
    - {every: 2B}
  seed: 0

runs:
  wide-en: {tokenizer: wide, mixture: {en: 1}}
  wide-de: {tokenizer: wide, mixture: {de: 1}}
  wide-fr: {tokenizer: wide, mixture: {fr: 1}}
  wide-ar: {tokenizer: wide, mixture: {ar: 1}}
  wide-zh: {tokenizer: wide, mixture: {zh: 1}}
  wide-en-de: {tokenizer: wide, mixture: {en: 1, de: 1}}
  wide-en-fr: {tokenizer: wide, mixture: {en: 1, fr: 1}}
  wide-en-ar: {tokenizer: wide, mixture: {en: 1, ar: 1}}
  wide-en-zh: {tokenizer: wide, mixture: {en: 1, zh: 1}}
  five-en: {tokenizer: five, mixture: {en: 1}}
  five-de: {tokenizer: five, mixture: {de: 1}}
  five-fr: {tokenizer: five, mixture: {fr: 1}}
  five-ar: {tokenizer: five, mixture: {ar: 1}}
  five-zh: {tokenizer: five, mixture: {zh: 1}}
  five-en-de: {tokenizer: five, mixture: {en: 1, de: 1}}
  five-en-fr: {tokenizer: five, mixture: {en: 1, fr: 1}}
  five-en-ar: {tokenizer: five, mixture: {en: 1, ar: 1}}
  five-en-zh: {tokenizer: five, mixture: {en: 1, zh: 1}}
  # The usual guess, by the sources' sizes. The others are from `lehr sweep --mixtures 12 --from mix-by-size`.
  # After the report, `lehr predict --add` sets the advised mixture against the equal one at four times this size.
  mix-by-size: {tokenizer: five, mixture: {en: 1, de: 1, fr: 1, ar: 1, zh: 1}, temperature: 3, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-01: {tokenizer: five, mixture: {en: 1, de: 1, fr: 1, ar: 1, zh: 1}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-02: {tokenizer: five, mixture: {en: 12, de: 2.7, fr: 5.7, ar: 26, zh: 54}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-03: {tokenizer: five, mixture: {en: 54, de: 12, fr: 2.7, ar: 5.7, zh: 26}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-04: {tokenizer: five, mixture: {en: 26, de: 54, fr: 12, ar: 2.7, zh: 5.7}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-05: {tokenizer: five, mixture: {en: 5.7, de: 26, fr: 54, ar: 12, zh: 2.7}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-06: {tokenizer: five, mixture: {en: 2.7, de: 5.7, fr: 26, ar: 54, zh: 12}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-07: {tokenizer: five, mixture: {en: 10, de: 18, fr: 14, ar: 33, zh: 25}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-08: {tokenizer: five, mixture: {en: 25, de: 10, fr: 18, ar: 14, zh: 33}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-09: {tokenizer: five, mixture: {en: 33, de: 25, fr: 10, ar: 18, zh: 14}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-10: {tokenizer: five, mixture: {en: 14, de: 33, fr: 25, ar: 10, zh: 18}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-11: {tokenizer: five, mixture: {en: 18, de: 14, fr: 33, ar: 25, zh: 10}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}
  mix-12: {tokenizer: five, mixture: {en: 8.3, de: 26, fr: 46, ar: 4.7, zh: 15}, model: {layers: 6, width: 512, heads: 4, feed_forward: 1408}, tokens: 2B, schedule: {warmup: 100M, decay: 0.2}, branch_points: []}

cooldowns:
  # A shorter budget from a trunk. To go further, raise `tokens` to 100B and `decay` to 20B: the trunks are reused,
  # and {at: 24B, tokens: 6B}, with 24B among the branch points, keeps the 30B models.
  wide-en-15B: {from: wide-en, at: 12B, tokens: 3B, keep_optimizer: true}
  five-en-15B: {from: five-en, at: 12B, tokens: 3B, keep_optimizer: true}

evals:
  flores:
    task: parallel
    languages:
      en: "hf://datasets/openlanguagedata/flores_plus/devtest/eng_Latn.jsonl"
      de: "hf://datasets/openlanguagedata/flores_plus/devtest/deu_Latn.jsonl"
      fr: "hf://datasets/openlanguagedata/flores_plus/devtest/fra_Latn.jsonl"
      ar: "hf://datasets/openlanguagedata/flores_plus/devtest/arb_Arab.jsonl"
      zh: "hf://datasets/openlanguagedata/flores_plus/devtest/cmn_Hans.jsonl"

report:
  metric: {en: 1, de: 1, fr: 1, ar: 1, zh: 1}   # Raise the weight of a language that matters more.
  target_tokens: 30B               # The advice allows for the repeats of a run of this length.
  columns: [tokenizer, en, de, fr, ar, zh, metric]
  labels: {en: English, de: German, fr: French, ar: Arabic, zh: Chinese, weighted mean: mean}
