# The settings that switch today's defaults off. This file stays as it is: every later release must plan it.
sources:
  notes: {path: data/notes.jsonl, adjust_split: false}
tokenizers:
  bytes: {kind: bytes}
runs:
  plain: {recipe: null, tokens: 200k}
phases:
  more: {from: plain, recipe: null, tokens: 100k}
sft:
  tuned: {from: plain, pairs: data/pairs.jsonl, max_dropped: 0.5, split: hash}
dpo:
  liked: {from: tuned, pairs: data/pairs.jsonl, chosen: "{completion}", rejected: "No.", max_dropped: 0.5, split: hash}
evals:
  ends: {task: generate, path: data/pairs.jsonl, prompt: "{prompt}", answer: "{completion}", group_by: prompt}
