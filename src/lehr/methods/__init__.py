"""The fine-tuning methods. Each is a module here and a row in `lehr.params.methods`, and nothing else names it.

A method's `run(context)` makes a `FineTuning`, which loads the model and reads the examples, and gives it three things:

- a feed, which makes each step's batches. An `OnPolicyFeed` makes them from the model as it then is;
- an objective, from the model and a batch to a summed loss;
- an evaluator, which scores the held-out examples.

`sft` is the shortest method: start from a copy of it. `fine_tuning` has what every method shares, and
`on_policy` what those do in which a model trains on its own replies.
"""
