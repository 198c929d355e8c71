# yaml-language-server: $schema=workflow/params.schema.json
# From a folder of your own documents to a small model that writes like them, and chats in llama.cpp. Put there:
#   data/text/         your text: PDF, Word, EPUB, HTML, .txt, .md, .jsonl, .csv or .parquet, also in zip or tar files
#   data/chat.jsonl    examples of replies: {"prompt": ..., "completion": ...} or {"messages": [...]} on each line
# Without such examples, delete everything from `sft` on. This needs lehr's `documents` and `dedup` extras.
# Run it with `snakemake --cores all`. On 500 kB of text, that takes a laptop about two minutes.
# `lehr size base --time 10min` fits the run to another time.

sources:
  text:
    path: data/text
    near_duplicates: 0.8     # Of two documents that are this similar, one is kept.
    recurring_lines: 5       # A line that so many documents have, such as a licence's, is removed.

tokenizers:
  bpe: {train_on: [text]}

runs:
  base: {}                   # Its size, length and rates follow the text. `lehr plan` shows them.

sft:
  # Without `replay`, so small a model forgets its prose.
  chat: {from: base, pairs: data/chat.jsonl, chat: true, method: full, epochs: 8, replay: 0.2}

exports:
  chat: {from: chat, formats: [hf, gguf]}   # llama-cli -m results/exports/chat/model.gguf
