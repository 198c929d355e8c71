# A temperature, and the report's weights and labels. This file stays as it is: every later release must plan it.
sources:
  notes: {path: data/notes.jsonl}
  lines: {path: data/lines.txt}
tokenizers:
  bpe: {train_on: [notes], vocab_size: 300}
runs:
  by-size: {temperature: 2}
report:
  metric: {notes: 2, lines: 1}
  target_tokens: 1M
  predicted: [by-size]
  labels: {by-size: By size}
  columns: [mixture, metric]
