"""What becomes of the errors of the Hub's client, against a stand-in server."""

import pytest
from data_helpers import _Handler

from lehr.data.io.network import Outage, translated
from lehr.data.io.remote import HubPath
from lehr.data.model_files import describe_hub, download
from lehr.errors import LehrError

TOKEN = "made-up-token"


def answer_with(monkeypatch, status, code=""):
    headers = {"X-Error-Code": code, "X-Error-Message": f"you sent {TOKEN} for http://store/file?signature=made-up"}
    monkeypatch.setattr(_Handler, "do_GET", lambda handler: handler.reply(status, headers))
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@pytest.mark.parametrize(
    ("status", "code", "about_a_model", "about_data"),
    [
        (404, "RepoNotFound", "neither a folder nor a Hub model", "closed to you"),
        (404, "RevisionNotFound", "@v2 .* no such revision", "@v2 .* no such revision"),
        (403, "GatedRepo", "Accept its terms", "Accept its terms"),
        (400, "", "you sent", "you sent"),
        (429, "", "not available now", "not available now"),
        (503, "", "not available now", "not available now"),
    ],
)
def test_an_answer_is_explained_without_secrets(server, monkeypatch, status, code, about_a_model, about_data):
    answer_with(monkeypatch, status, code)
    requests = [(lambda: describe_hub("me/model", "v2"), about_a_model)]
    requests.append((HubPath.parse("hf://datasets/me/web@v2").commit, about_data))
    for request, message in requests:
        with pytest.raises(LehrError, match=message) as caught:
            request()
        assert isinstance(caught.value, Outage) == (status in (429, 503))
        assert "made-up" not in str(caught.value)


def test_a_mistyped_folder_is_no_outage(server):
    with pytest.raises(LehrError, match="'models/of/mine' is neither a folder"):
        download("models/of/mine", "main", "config.json")


@pytest.mark.parametrize("unknown", [LehrError, Outage])
def test_the_caller_says_what_an_unknown_error_is(unknown):
    with pytest.raises(LehrError, match="RuntimeError: lost") as caught, translated("me/model", unknown):
        raise RuntimeError("lost")
    assert type(caught.value) is unknown
