# FORWARD lehr.train
# ruff: noqa
