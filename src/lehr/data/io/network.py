"""What all requests share: the Hub's token, one translation of the clients' errors, and one policy for retries."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Event

import tenacity

from lehr.console import warn
from lehr.errors import LehrError
from lehr.url_secrets import masked_text, masked_url

ATTEMPTS = 6
DOWNLOAD_ATTEMPTS = 8
"""About two minutes, since giving up in the middle of a file may end a long job."""
FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 300.0
ACCESS_DENIED = (401, 403)
# Each client brings its own HTTP library, so errors are recognised by the names of their classes.
_NO_ANSWER = re.compile("Connect|Timeout|TransportError|Payload|Disconnect|gaierror|OfflineMode|LocalEntryNot")
_ON_KAGGLE = "KAGGLE_USER_SECRETS_TOKEN"  # Every Kaggle notebook has this variable, which Kaggle's module needs.
_PRINT_SECRET = "from kaggle_secrets import UserSecretsClient; print(UserSecretsClient().get_secret('HF_TOKEN'))"

tokens_in_use: list[str] = []
"""Every token that `hub_token` has returned, so that error messages can be cleared of them."""


class Outage(LehrError, ConnectionError):
    """A server cannot be reached now. That says nothing of whether a file exists, and trying again may help."""


class Refusal(LehrError):
    """A name is wrong, or is closed to this user. `status` is the HTTP status, if a server was asked."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def hub_token() -> str | None:
    """Return the token from HF_TOKEN, else from the Hub's login, else from Kaggle's secret HF_TOKEN.

    Kaggle's secret is copied into HF_TOKEN, where the Hub's client and child processes find it.
    """
    from huggingface_hub import get_token

    token = get_token()
    if token is None:
        token = find_kaggle_token()
        if token:
            os.environ["HF_TOKEN"] = token
    if token and token not in tokens_in_use:
        tokens_in_use.append(token)
    return token or None


@cache
def find_kaggle_token() -> str:
    """Return Kaggle's secret HF_TOKEN, or an empty string. Asking takes a request, so it is done once."""
    try:
        return _read_kaggle_secret()
    except Exception:  # Kaggle's errors quote its server's reply, which is not for a log.
        if _ON_KAGGLE in os.environ:
            warn(
                "Kaggle's secret HF_TOKEN cannot be read, so the Hub is used without a token. If you need one, attach "
                "that secret under Add-ons > Secrets and turn the internet on, or set the variable HF_TOKEN."
            )
        return ""


def _read_kaggle_secret() -> str:
    try:
        from kaggle_secrets import UserSecretsClient
    except ImportError:
        # The module is part of Kaggle's own Python, and is on no package index. A virtual environment hides it.
        outside = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent]
        python = shutil.which("python3", path=os.pathsep.join(outside))
        if python is None or _ON_KAGGLE not in os.environ:
            raise
        # Run from the root folder, so that it imports none of the project's files.
        reply = subprocess.run([python, "-c", _PRINT_SECRET], cwd="/", capture_output=True, text=True, check=True)
        return reply.stdout.split()[-1]  # Whatever that Python prints as it starts comes first.
    return UserSecretsClient().get_secret("HF_TOKEN").strip()


def http_status(error: BaseException) -> int | None:
    """Return the status of the response behind an error, if there was one."""
    response = getattr(error, "response", None)
    # httpx and requests attach the response. aiohttp puts the status on the error itself.
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None


@contextmanager
def translated(name: str, unknown: type[LehrError] = LehrError) -> Iterator[None]:
    """Turn any error of a request for `name` into an Outage, a Refusal or a plain LehrError.

    An error that has neither an HTTP status nor a known class becomes an `unknown`. Callers that move large files
    to or from the Hub pass Outage, since its transfer library can report a lost connection as any kind of error.
    """
    name = masked_url(name)
    try:
        if name.startswith("hf://"):
            hub_token()  # So that the Hub's client finds Kaggle's secret.
        yield
    except LehrError:
        raise
    except ImportError as error:
        raise LehrError(f"{name} needs another package: {error}") from None
    except Exception as error:
        raise _translation(error, name, unknown) from None


def one_line(error: BaseException) -> str:
    """An error's class and message, without secrets: a server may echo the token, and a URL's query may sign it."""
    text = f"{type(error).__name__}: {error}"
    for token in tokens_in_use:
        text = text.replace(token, "***")
    text = masked_text(text)
    return " ".join(text.split())[:300]


def _translation(error: Exception, name: str, unknown: type[LehrError]) -> LehrError:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError):
        return LehrError(f"{name} does not exist: its repository has no such revision.")
    if isinstance(error, GatedRepoError):
        return LehrError(f"{name} is gated. Accept its terms on the Hub, and set HF_TOKEN.")
    failed = f"the request for {name} failed. {one_line(error)}"
    if isinstance(error, HFValidationError):
        return Refusal(failed)

    # File systems wrap their errors, some even an outage as FileNotFoundError, so the innermost cause decides.
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    for cause in reversed(causes):
        status = http_status(cause)
        if status in ACCESS_DENIED or status == 404:
            hint = " If it is private or gated, set HF_TOKEN." if name.startswith("hf://") else ""
            return Refusal(f"{name} does not exist, or is closed to you (HTTP {status}).{hint}", status)
        if status and (status in (408, 429) or status >= 500):
            return Outage(f"{name} is not available now (HTTP {status}).")
        if any(_NO_ANSWER.search(base.__name__) for base in type(cause).__mro__):
            return Outage(f"{name} did not answer ({one_line(cause)}).")
    if isinstance(error, FileNotFoundError):
        return unknown(f"{name} cannot be read: it does not exist")
    server_answered = any(http_status(cause) for cause in causes)
    return LehrError(failed) if server_answered else unknown(failed)


def retrying(attempts: int = ATTEMPTS) -> tenacity.Retrying:
    """Back off and try again after an Outage, and after no other error. Use as `retrying()(function, *arguments)`."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Outage),
        stop=tenacity.stop_after_attempt(attempts),
        wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS, max=LONGEST_WAIT_SECONDS),
        reraise=True,
    )


def retrying_until(event: Event) -> tenacity.Retrying:
    """Like `retrying`, but the attempts go on until `event` is set, which also cuts a wait short."""
    return retrying().copy(stop=tenacity.stop_when_event_set(event), sleep=tenacity.sleep_using_event(event))
