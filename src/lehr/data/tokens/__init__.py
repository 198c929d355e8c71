"""From text to token ids, and from those to the windows that a model trains on.

- `tokenizer` has the `Tokenizer` that all of lehr uses, and trains a byte-level BPE.
- `tokenise` turns a corpus into shards, and `ready_made` makes shards of tokens that a user brings.
- `shards` has their format, and reads them back. `remote_shards` keeps a few remote ones on disk at a time.
- `stream` decides which source, shard and window comes at each position of a run.
"""
