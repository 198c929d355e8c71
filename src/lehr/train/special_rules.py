"""Rules for the parts of a model that neither AdamW nor Muon trains."""

from lehr.model.base import LanguageModel
from lehr.params.optimizer import OptimizerSettings
from lehr.train.rule import Rule


def special_rules(model: LanguageModel, settings: OptimizerSettings) -> list[Rule]:
    """A rule for each such part."""
    return []
