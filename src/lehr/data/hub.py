"""What all calls to the Hugging Face Hub share."""

import os
from functools import cache


def hub_token() -> str | None:
    """The token from HF_TOKEN, else from the Hub's login, else from Kaggle's secret HF_TOKEN.

    Kaggle's becomes HF_TOKEN, where the Hub's client and child processes find it.
    """
    from huggingface_hub import get_token

    if (token := get_token()) is None and (token := find_kaggle_token()):
        os.environ["HF_TOKEN"] = token
    return token or None


@cache
def find_kaggle_token() -> str:
    """The secret, or nothing. Asking takes a request, so it is done once."""
    try:
        from kaggle_secrets import UserSecretsClient

        return UserSecretsClient().get_secret("HF_TOKEN").strip()
    except Exception:  # This is not Kaggle, or the notebook lacks the secret. The caller says what to set.
        return ""


def http_status(error: BaseException) -> int | None:
    """The status of the response behind an error, if there was one."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None
