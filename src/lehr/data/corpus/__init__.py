"""From a source's files to a corpus: its distinct documents, split into a training set and a validation set.

Start with `corpus_files.write_corpus`, which calls the others in this order:

- `read_documents` makes documents of files, and passes them through the plug-ins in `filters`.
- `ingest` does that in parallel, and stores the documents in cached Parquet files, called parts.
- `recurring_lines` writes those parts again without their boilerplate, if the source asks for that.
- `deduplicate` decides which documents are trained on, held out or removed as copies, by the hashes of `split`
  and `minhash`.
- `adjust_split` corrects the size of the validation set, and removes its near copies from training.
- `corpus_files` writes the corpus's folder, and reads it for later stages. `file_report` says what became of each
  file.

`leaks` finds the text that two sets share, for `adjust_split` and for the evaluations. It and `minhash` share `ngrams`.
"""
