"""Tokenizers: how text becomes token ids. Read `tokenizer` first.

- `tokenizer` has the `Tokenizer` that all of lehr uses, and trains a byte-level BPE.
- `sample` chooses the text that a BPE is trained on, and measures how well a tokenizer suits some text.
- `ready_made` takes a tokenizer from the Hub or from a folder, in place of training one.
- `bulk_encode` gives the same ids faster, for tokenising a whole corpus.
"""
