"""Everything between a user's files and the batches that a model trains on. Nothing here imports torch.

`records` is the one reader of users' files. Read it first. It finds and parses them through `io`, and gets the text of
documents, such as PDF and Word files, from `extraction`. Then:

- `corpus` turns a source's records into documents, removes duplicates and holds out the validation set.
- `tokens` has the tokenizer, writes the documents as shards of token ids, and streams shuffled windows of them.
- `sft` turns prompts and conversations into examples for fine-tuning.
- `synthetic` has a teacher write examples from documents.
- `media` does the reading and encoding for images, audio and video.

These share `pieces`, which caches the work on each file and runs it in parallel, and `hashing`. `model_files` finds
and describes pretrained models and ready-made tokenizers.
"""
