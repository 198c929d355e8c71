"""A teacher behind OpenAI's chat completions API, such as Ollama, llama-server or a paid service."""

import ipaddress
import os
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
import tenacity

from lehr.console import printable
from lehr.data.io import network
from lehr.data.sft.messages import Message
from lehr.errors import LehrError
from lehr.params.synthetic import Synthetic
from lehr.url_secrets import masked_url

_USUAL_KEY = "OPENAI_API_KEY"
_SECONDS = (10, 1800)  # To connect, and to answer. A large model on a CPU is slow, and requests queue.
_ATTEMPTS = 8
_PASSING = (408, 409, 429)  # With all from 500 on, the statuses after which the API's guide says to try again.
# Reasoning would use up the reply's tokens. Ollama reads the first of these, and llama-server and vLLM the second.
_NO_REASONING = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}


class Reply(NamedTuple):
    """What a teacher wrote, and whether it got to its end."""

    text: str
    is_whole: bool


class _Busy(network.Outage):
    """A failure that may pass. `seconds` is the least that the server asked to wait."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds


class Server:
    """Asks one server, from any number of threads. Nothing goes to any other address."""

    def __init__(self, settings: Synthetic) -> None:
        address = urlsplit(str(settings.teacher))
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url = address._replace(path=f"{path}/chat/completions").geturl()
        self.name = masked_url(str(settings.teacher))
        self.model = settings.model
        self.is_local = _is_loopback(address.hostname or "")
        # A key that was set for other programs does not travel unencrypted.
        variable = settings.key_variable or (_USUAL_KEY if self.is_local or address.scheme == "https" else "")
        self.key = os.environ.get(variable, "").strip()
        if settings.key_variable and not self.key:
            raise LehrError(f"key_variable: the environment has no {variable}.")
        if self.key:
            network.tokens_in_use.append(self.key)
        self.has_answered = self.has_written = False
        self.refused = 0
        """How many forms of a request, from the fullest on, it has refused."""

    def ask(self, messages: list[Message], **sampling: Any) -> Reply:
        """Return the reply to a conversation. Servers differ in the options that they know, so some may be left out."""
        backoff = tenacity.wait_exponential(network.FIRST_WAIT_SECONDS) + tenacity.wait_random(
            0, network.FIRST_WAIT_SECONDS
        )

        def wait(state: Any) -> float:
            return max(backoff(state), min(state.outcome.exception().seconds, network.LONGEST_WAIT_SECONDS))

        post = network.retrying(_ATTEMPTS).copy(wait=wait)
        forms = [sampling | _NO_REASONING, sampling, {}]
        for number in range(self.refused, len(forms)):
            response = post(self._post, {"model": self.model or "default", "messages": messages, **forms[number]})
            if response.status_code not in (400, 422):
                self.refused = self.refused if self.has_written else number
                break
        if response.status_code in (400, 422) and self.has_written:  # It refuses this passage, as a filter may.
            return Reply(self._complaint(response), is_whole=False)
        if response.status_code != 200:
            needs_key = response.status_code in network.ACCESS_DENIED
            hint = f" Put its key into {_USUAL_KEY}, or name another variable in `key_variable`." if needs_key else ""
            if response.status_code == 404 and "model" in response.text:
                hint = f" Check `model`. Ollama must first get it: `ollama pull {self.model or 'MODEL'}`."
            raise LehrError(self._complaint(response) + hint)
        try:
            choice = response.json()["choices"][0]
            self.has_written = True
            return Reply(choice["message"]["content"] or "", choice.get("finish_reason") != "length")
        except (ValueError, LookupError, TypeError):
            raise LehrError(f"{self._complaint(response)} That is no chat completion.") from None

    def _post(self, body: dict[str, Any]) -> requests.Response:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with requests.Session() as session:
            session.trust_env = not self.is_local  # Or a proxy would be sent what is meant to stay on this machine.
            try:
                response = session.post(self.url, json=body, headers=headers, timeout=_SECONDS, allow_redirects=False)
            except requests.RequestException as error:
                cause = f"the teacher at {self.name} does not answer ({type(error).__name__})."
                if isinstance(error, requests.ConnectionError) and self.is_local and not self.has_answered:
                    raise LehrError(f"{cause} Start its server, name another `teacher`, or give `pairs`.") from None
                raise _Busy(cause) from None
        self.has_answered = True
        may_pass = response.status_code in _PASSING or response.status_code >= 500
        if may_pass and "insufficient_quota" not in response.text:  # No wait brings credit back.
            seconds = response.headers.get("Retry-After", "")
            raise _Busy(self._complaint(response), float(seconds) if seconds.replace(".", "", 1).isdecimal() else 0)
        return response

    def _complaint(self, response: requests.Response) -> str:
        text = response.text
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            text = f"{response.json()['error']['message'].rstrip('.')}."
        text = text.replace(self.key, "***") if self.key else text
        return f"the teacher at {self.name} said HTTP {response.status_code}: {printable(' '.join(text.split())[:300])}"


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
