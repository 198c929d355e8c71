import pytest

from lehr.params.base import length_of
from lehr.params.methods import Sft
from lehr.params.optimizer import Decay, Schedule


@pytest.mark.parametrize("decay", [1.0, 1, "6400"])
def test_a_decay_of_one_is_the_whole_run(decay):
    curve = Schedule(warmup=0, decay=decay).curve(100, 64)
    assert [curve.multiplier(step) for step in range(100)] == pytest.approx([1 - step / 100 for step in range(100)])
    assert curve.cooled


def test_one_with_a_decimal_point_is_a_share_and_without_it_a_count():
    for written, steps in ((1.0, 50), (1, 1), (0.5, 25)):
        stored = Sft.model_validate({"from": "a", "pairs": "b", "stop_after": written}).chosen()
        assert length_of(Sft.model_validate(stored).stop_after, 50) == steps


@pytest.mark.parametrize(
    ("settings", "cooled"),
    [
        ({"decay": 64}, False),
        ({"decay": 128}, False),
        ({"decay": 640}, True),
        ({"floor": 0.2}, True),
        ({"floor": 0.21}, False),
        ({"decay": 0, "warmup": 64_000}, False),
        ({"name": "cosine", "warmup": 6400}, False),
        ({"name": "cosine", "floor": 0.1}, True),
    ],
)
def test_a_run_is_cooled_if_its_rate_came_down(settings, cooled):
    assert Schedule(**settings).curve(100, 64).cooled == cooled


def test_a_run_that_stops_early_or_branches_late_goes_by_its_last_rate():
    curve = Schedule(name="cosine").curve(100, 64)
    assert [curve.model_copy(update={"steps": steps}).cooled for steps in (60, 95)] == [False, True]
    assert curve.branch(Decay(start=95, steps=1, shape="linear", floor=0.5)).cooled
