# lehr's pipeline, for Snakemake. Edit params.yaml, then run `snakemake --cores all`.
# dvc.yaml is the same pipeline for DVC, and either engine reuses what the other built.
from lehr.pipeline.workflow import PACKAGED_RULES


include: PACKAGED_RULES


rule all:
    """Build everything that params.yaml asks for."""
    input:
        plan.manifests(),


# Your own rules go below.
