"""Evaluation: running a model on held-out data to get its scores. Read tasks.py first.

- items.py turns the files of an entry of `evals` into texts or questions.
- seen.py tells which of those a model was trained on. No figure counts them.
- scorer.py has the `Scorer`, which runs a model over sequences of any length.
- tasks.py scores items with a `Scorer`: text, multiple choice, last word and generation.
- harness.py runs lm-evaluation-harness. harness_files.py reads its task files for the plan, which need not import it.
- media_scores.py scores images, audio and video.

Scores are stored, compared and given intervals in `lehr.analysis`.
"""
