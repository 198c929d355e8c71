# yaml-language-server: $schema=workflow/params.schema.json
# A model of GPT-2's size, 124M parameters, on FineWeb-Edu, scored beside OpenAI's. The latter needs lehr's `hf` extra.
# `lehr smoke` checks the whole job first, at a tiny size, and `lehr gpu-check` measures your GPU on this shape.

runtime:
  devices: auto

sources:
  web: {path: "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet", max_bytes: 13GB, validation: 5MB}

tokenizers:
  gpt2: {from: openai-community/gpt2}

runs:
  base:
    model: {layers: 12, width: 768, heads: 12, feed_forward: 2048, context: 1024, tied_embeddings: true}
    recipe: scaled       # The batch, the learning rate and the weight decay, by the run's size.
    schedule: {warmup: 25M}
    tokens: 20x
    eval_every: 250M
    seed: 0

pretrained:
  openai: {from: openai-community/gpt2}

evals:
  lambada: {task: last_word, path: "hf://datasets/EleutherAI/lambada_openai/data/lambada_test_en.jsonl"}

exports:
  base: {from: base, formats: [hf], dtype: bf16}
