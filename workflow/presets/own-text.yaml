# yaml-language-server: $schema=workflow/params.schema.json
# From a folder of your own text to a small model that chats in llama.cpp. Put there:
#   data/text/         your text: .txt, .md, .jsonl, .csv or .parquet, in any subfolders
#   data/chat.jsonl    examples of replies: {"prompt": ..., "completion": ...} or {"messages": [...]} on each line
# Without such examples, delete `sft`, and export from `base`. Then run `snakemake --cores all`.

runtime:
  devices: auto
  checkpoint_minutes: 10

sources:
  text: {path: data/text, validation: 0.05}

tokenizers:
  bpe: {train_on: [text], vocab_size: 4096}

runs:
  base:
    # This takes a few minutes on a laptop. With more text and time, raise the width, the layers and the tokens
    # together. A token is about 4 bytes, and text is worth repeating up to four times.
    model: {layers: 2, width: 128, context: 256}
    optimizer: {name: muon, lr: 0.03}
    tokens: 2M
    batch_tokens: 2048
    seed: 0

sft:
  chat: {from: base, pairs: data/chat.jsonl, chat: true, method: full, epochs: 8}

exports:
  chat: {from: chat, formats: [hf, gguf]}   # llama-cli -m results/exports/chat/model.gguf
