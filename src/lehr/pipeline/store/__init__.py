"""Where finished work is kept, and the hashes that name it.

- `entries` has one fingerprint's folder: start there. `contents` lists all of them.
- `publishing` links results into results/. `held_inputs` gives a running stage its inputs, and `locks` protects them.
- `sources_lock` hashes the user's files and `code_hash` lehr's own, both with the cache in `file_hashes`.
"""
