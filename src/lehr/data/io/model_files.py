# FORWARD lehr.data.model_files
# ruff: noqa
# fmt: off
from lehr.data.model_files import TRUST  # MOVED
from lehr.data.model_files import _CONTEXT_KEYS  # MOVED
from lehr.data.model_files import _INDEX  # MOVED
from lehr.data.model_files import _UNSTATED_CONTEXT  # MOVED
from lehr.data.model_files import _check_supported  # MOVED
from lehr.data.model_files import _hub_errors  # MOVED
from lehr.data.model_files import _require_config  # MOVED
from lehr.data.model_files import _text_config  # MOVED
from lehr.data.model_files import _tokenizer_files  # MOVED
from lehr.data.model_files import _weight_files  # MOVED
from lehr.data.model_files import context_of  # MOVED
from lehr.data.model_files import count_parameters  # MOVED
from lehr.data.model_files import describe  # MOVED
from lehr.data.model_files import describe_folder  # MOVED
from lehr.data.model_files import describe_hub  # MOVED
from lehr.data.model_files import download  # MOVED
from lehr.data.model_files import hub_file  # MOVED
from lehr.data.model_files import needs_own_code  # MOVED
