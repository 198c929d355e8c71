import pytest

from lehr.errors import LehrError
from lehr.params.load import load_params

CLEAN = "sources:\n  notes:\n    path: données\n    validation: 0.05\n"


def loaded(folder, content):
    (folder / "params.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_params(folder / "params.yaml")


@pytest.mark.parametrize(
    "content",
    [CLEAN.encode("utf-8-sig"), CLEAN.encode("utf-16"), CLEAN.replace("\n", "\r\n"), CLEAN.replace("0.05", "5%")],
)
def test_params_as_people_save_them(tmp_path, content):
    assert loaded(tmp_path, content) == loaded(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "line 3: this is not UTF-8"),
        (CLEAN.replace("path: ", "path:\xa0"), "Line 3 has a no-break"),
        (CLEAN.replace("données", '"C:\\Users\\me"'), "forward slashes"),
        (CLEAN.replace("données", "2024-13-45"), "put it in quotes"),
        (CLEAN.replace("données", "{question}"), 'in quotes: "{question}"'),
        (CLEAN.replace("données", "Q: x"), "line 3: .* in quotes"),
    ],
)
def test_a_slip_in_params_is_named(tmp_path, content, message):
    with pytest.raises(LehrError, match=message):
        loaded(tmp_path, content)
