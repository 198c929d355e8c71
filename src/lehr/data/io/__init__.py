"""Finding users' files, and splitting them into rows. `lehr.data.records` puts these steps together:

- `files` lists the files that a `path` setting names. `remote` lists and reads those behind URLs.
- `formats` picks a file's format, and `archives` unpacks zip and tar files.
- `text_stream` decompresses and decodes a file.
- `json_rows` and `table_rows` each split one family of formats into rows.

`network` has the token, the errors and the retries of every request that lehr makes.
"""
