"""One module a stage kind. Each has `run(context)`, which fills `context.out` and returns its facts."""
