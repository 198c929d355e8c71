"""For `show_plan`, until it calls `dvc_problems` itself."""

from typing import Any

from lehr.pipeline.dvc_file import dvc_problems


def missing_dvc_stages(project: Any, plan: Any) -> list[str]:
    """See `dvc_problems`."""
    return dvc_problems(project, plan.params)


def missing_rules(*_: Any) -> list[str]:
    """Snakemake tells."""
    return []


empty_sections = missing_rules
