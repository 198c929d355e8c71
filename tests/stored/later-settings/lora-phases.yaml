# Phases with adapters, epochs and 8-bit moments. This file stays as it is: every later release must plan it.
sources:
  notes: {path: data/notes.jsonl}
tokenizers:
  bytes: {kind: bytes}
runs:
  small: {model: {layers: 1, width: 16, context: 32}}
phases:
  adapted:
    from: small
    method: lora
    rank: 4
    alpha: 8
    dropout: 0.1
    targets: []
    adapt_embeddings: true
    lr: 0.001
    epochs: 2
  lean: {from: small, moments: 8bit}
