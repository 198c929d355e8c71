"""From a source's files to a corpus: its distinct documents, split into a training set and a validation set.

Start with `build.write_corpus`, which calls the others in this order:

- `documents` makes documents of files, and passes them through the source's filters.
- `ingest` does that in parallel, and caches the documents in Parquet files, called parts.
- `recurring_lines` writes those parts again without their boilerplate, if the source asks for that.
- `split` decides which documents are trained on, held out or removed as copies.
- `parts` writes the corpus's folder, and reads it for later stages.

`leaks` finds the text that documents share, for `split` and for the evaluations.
"""
