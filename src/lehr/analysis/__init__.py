"""What a study's scores mean: intervals, rankings, comparisons and scaling laws. Nothing here imports torch.

- summary.py has the types of summary.json, which hold all that this package decides. Read it first.
- scores.py stores what an evaluation measured, intervals.py gives scores and their differences intervals, and
  checks.py flags the scores that would mislead.
- verdict.py compares and ranks models. Nothing else does.
- recipe.py says how a model was made, and comparisons.py uses that to find the models that answer one question.
  parents.py weighs a model against the one that it started from.
- laws.py finds the models that share a scaling law, and the run that it advises. scaling_fit.py gives a law its
  intervals and its verdict, from the optimiser in scaling_law.py and the runs in ladder.py.
- mixtures.py does the same for the runs that differ in their mixtures alone, with the arithmetic in mixture_fit.py.
"""
