"""Images, audio and video. Each becomes a matrix with a row for each position that it takes in a sequence.

Read prepare.py first. It fills a source's folder, once, with the help of these:

- layouts.py finds each piece of media and its caption in a user's files.
- convert.py turns a file's bytes into its matrix, and a generated matrix into a file.
- clips.py stores the matrices, and reads them back for training and scoring.

To generate audio or video, a model predicts the tokens or latents of codecs.py.
"""
