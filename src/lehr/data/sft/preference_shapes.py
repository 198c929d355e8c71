# ruff: noqa
# fmt: off
# mypy: ignore-errors
# TEMPORARY: for callers that have not moved yet.
from collections import namedtuple
from lehr.data.sft import preferences
from lehr.data.sft.pair_shapes import old
Preference = namedtuple("Preference", "chosen rejected")
class PreferenceReader(preferences.PreferenceReader):
    def shape(self, record): return Preference(*map(old, super().shape(record).sides))
