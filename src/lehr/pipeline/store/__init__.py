"""Where finished work is kept, and the hashes that name it.

- `entries` has one fingerprint's folder, and gives a running stage its inputs: start there.
- `contents` lists all the folders, `publishing` links results into results/, and `locks` says who is using what.
- `sources_lock` pins the user's files. `hashes` remembers files' hashes, and hashes lehr's own code.
"""
