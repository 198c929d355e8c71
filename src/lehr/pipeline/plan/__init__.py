"""From params.yaml to one spec a stage."""
