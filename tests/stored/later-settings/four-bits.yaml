# LoRA on 4-bit weights. This file stays as it is: every later release must plan it. The download has no weights.
sources:
  notes: {path: data/notes.jsonl}
pretrained:
  base: {from: ./download}
phases:
  read: {from: base, method: lora, quantize: nf4, epochs: 1}
sft:
  tuned: {from: base, pairs: data/pairs.jsonl, quantize: nf4}
dpo:
  liked: {from: tuned, pairs: data/pairs.jsonl, chosen: "{completion}", rejected: " no", quantize: nf4}
