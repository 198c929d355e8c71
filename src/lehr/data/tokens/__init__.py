"""Token shards, and the stream of training windows that is read from them. Read `stream` first.

- `stream` decides which source, shard and window comes at each position of a run.
- `shards` tokenises a corpus into shards, and reads them back.
- `ready_made` makes shards of tokens that a user brings.
- `remote_shards` keeps a few shards of a remote source on disk at a time.
"""
