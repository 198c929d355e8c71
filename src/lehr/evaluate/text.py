# FORWARD lehr.evaluate.scorer
# ruff: noqa
# fmt: off
from lehr.evaluate.scorer import Scorer  # MOVED
from lehr.evaluate.scorer import score_text  # MOVED
from lehr.evaluate.scorer import first_texts  # MOVED
