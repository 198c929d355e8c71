# FORWARD lehr.train.job
# ruff: noqa
# fmt: off
from lehr.train.job import Objective  # MOVED
from lehr.train.job import cross_entropy  # MOVED
from lehr.train.job import objective_of  # MOVED
