# FORWARD lehr.params.optimizer
# ruff: noqa
# fmt: off
from lehr.params.optimizer import COOLED_SHARE  # MOVED
from lehr.params.optimizer import DEFAULT_WARMUP_STEPS  # MOVED
from lehr.params.optimizer import Decay  # MOVED
from lehr.params.optimizer import DecayShape  # MOVED
from lehr.params.optimizer import LearningRateCurve  # MOVED
from lehr.params.optimizer import Schedule  # MOVED
from lehr.params.optimizer import snap  # MOVED
