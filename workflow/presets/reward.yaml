# yaml-language-server: $schema=workflow/params.schema.json
# A tiny model learns to add from a pupil who mostly forgets to carry. A reward for right answers then cures it of that.
# `lehr init` has written the three files in data/. Run `snakemake --cores all`.

sources:
  homework: {path: data/homework.jsonl, validation: 0.05}

tokenizers:
  digits: {train_on: [homework], vocab_size: 259}   # Bytes alone.

runs:
  base:
    model: {layers: 2, width: 64, heads: 4, context: 32}
    tokens: 3M             # lehr warns of so many repeats, but with 2M some seeds never find the rule.
    # Regularised as for prose, it would take far longer to find the rule.
    dropout: 0
    embedding_dropout: 0
    optimizer: {weight_decay: 0.1}

sft:
  tuned: {from: base, pairs: data/replies.jsonl, lr: 0.0005}   # It learns to give one answer, and then to stop.

grpo:
  solver: {from: tuned, prompts: data/sums.jsonl, prompt: "{question}", answer: "{answer}", epochs: 2, max_tokens: 6}

report:
  prompts: ["12+"]
