"""Evaluation: running a model on held-out data to get its scores. Read text.py first.

- text.py has the `Scorer`, which runs a model over sequences of any length, and gives bits per byte.
- items.py turns the files of an entry of `evals` into texts, or with questions.py into questions. Neither needs torch.
- seen.py tells which passages and questions a model was trained on. No figure counts those.
- tasks.py scores those with a `Scorer`: text, multiple choice, last word and generation.
- media_scores.py scores images, audio and video.

Scores are stored, compared and given intervals in `lehr.analysis`.
"""
