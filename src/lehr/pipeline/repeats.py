# FORWARD lehr.params.training
# ruff: noqa
# fmt: off
from lehr.params.training import MOST_EPOCHS_WITH_DROPOUT  # MOVED
from lehr.params.training import repeat_warnings  # MOVED
from lehr.params.training import shown_epochs  # MOVED
