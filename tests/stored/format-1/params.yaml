# The project whose results lie beside this file. They stay as they are: every later release must open them.
runtime: {threads: 1}
sources:
  notes: {path: data/notes.jsonl, validation: 0.1}
  pictures: {path: data/pictures, kind: image, validation: 0.25}
  tones: {path: data/tones, kind: audio, validation: 0.25}
media:
  image: {size: 4, patch: 2}
  audio: {sample_rate: 8000, mels: 4, codes: 4}
tokenizers:
  bpe: {train_on: [notes], vocab_size: 280}
defaults:
  mixture: {notes: 1}
  model: {layers: 1, width: 8, heads: 1, context: 32}
  schedule: {warmup: 128, decay: 0.5}
  batch_tokens: 64
  tokens: 512
runs:
  plain: {}
  trits: {model: {weights: ternary, pattern: SL, layers: 2, modes: 4, experts: 2}, schedule: {decay: 0}}
phases:
  senses: {from: plain, mixture: {notes: 1, pictures: 1, tones: 1}, schedule: {decay: 0}}
sft:
  tuned: {from: plain, pairs: data/pairs.jsonl, rank: 1, batch_examples: 4}
report: {sample_tokens: 4}
