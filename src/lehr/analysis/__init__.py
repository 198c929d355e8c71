"""Scaling laws, comparisons and intervals. Nothing here imports torch.

- scores.py stores what an evaluation measured. Read it first.
- intervals.py gives a score its standard error, and the difference between two groups of models its interval.
- checks.py flags the scores that cannot be ranked.
- verdict.py compares and ranks models. Nothing else does.
- recipe.py says how a model was made, and compare.py uses that to find the models that answer one question.
  sweeps.py joins the comparisons along one setting, and parents.py weighs a model against the one it started from.
- scaling_law.py has the scaling law and its optimiser, and ladder.py the runs that it is fitted to. scaling_fit.py adds
  intervals from resampling.py, and a verdict from law_checks.py. shape_family.py turns a size into a shape.
"""
