"""The typed schema of params.yaml."""
