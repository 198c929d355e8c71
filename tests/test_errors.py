import pytest

from lehr.data.io.network import Outage
from lehr.errors import LehrError, about, nearest
from lehr.launch import _explain_failure
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings

KEYS = [*Shape.model_fields, *OptimizerSettings.model_fields]


@pytest.mark.parametrize(
    ("word", "meant"),
    [("widht", "width"), ("n_layers", "layers"), ("LR", "lr"), ("beta", "betas"), ("tied", "tied_embeddings")],
)
def test_a_slip_gets_a_hint(word, meant):
    assert nearest(word, KEYS) == f"Did you mean '{meant}'?"


@pytest.mark.parametrize("word", ["dropout", "learning_rate", "head_dim", "epochs", "activation", "bias", "eps"])
def test_another_word_gets_every_choice(word):
    assert nearest(word, KEYS) == f"Choose from: {', '.join(KEYS)}."


def test_a_list_that_is_cut_says_so():
    assert nearest("other", map(str, range(100))).endswith("58, 59, and 40 more.")


@pytest.mark.parametrize(("code", "name"), [(-9, "SIGKILL"), (-40, "signal 40")])
def test_the_signal_that_ended_a_rank_is_named(capsys, code, name):
    _explain_failure("models/small", f"exitcode  : {code} (pid: 1)", already_shown=False)
    assert f"a rank was ended by {name}" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [LehrError, Outage])
def test_a_key_goes_in_front_and_an_outage_stays_one(kind):
    with pytest.raises(kind, match=r"^sources\.web: lost$"), about("sources.web"):
        raise kind("lost")
