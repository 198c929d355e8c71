"""PDF, Word, OpenDocument, RTF, EPUB and HTML files give their text, whichever program wrote them."""

import gzip
import textwrap

import pytest
from document_helpers import docx, pdf, run, text_of, word_paragraph, zipped
from helpers import stories

from lehr.errors import LehrError

PARAGRAPHS = [f"{story} Ça coûte {number} €." for number, story in enumerate(stories(60, sentences=11))]


def by_pandoc(folder, extension):
    (folder / "book.md").write_text("\n\n".join(["# The Wood", *PARAGRAPHS]), encoding="utf-8")
    run("pandoc", "-s", "-M", "pagetitle=Tales", "book.md", "-o", f"book.{extension}", folder=folder)
    return folder / f"book.{extension}"


@pytest.mark.parametrize("extension", ["docx", "odt", "rtf", "epub", "html"])
def test_what_pandoc_writes(tmp_path, extension):
    assert text_of(by_pandoc(tmp_path, extension)).split("\n\n") == ["The Wood", *PARAGRAPHS]


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["pdf", "docx", "odt", "rtf", "epub", "html"])
def test_what_libreoffice_writes(tmp_path, tmp_path_factory, extension):
    source = by_pandoc(tmp_path, "docx" if extension == "odt" else "odt")
    profile = f"-env:UserInstallation={(tmp_path_factory.getbasetemp() / 'libreoffice').as_uri()}"  # Slow to make.
    run("soffice", profile, "--headless", "--convert-to", extension, "--outdir", "out", source.name, folder=tmp_path)
    paragraphs = text_of(tmp_path / f"out/book.{extension}").split("\n\n")
    if extension == "html":  # It has the first page's number at its end.
        paragraphs = paragraphs[: len(PARAGRAPHS) + 1]
    assert paragraphs == ["The Wood", *PARAGRAPHS]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["", "body {columns: 2; text-align: justify} p {margin: 0; text-indent: 2em}"])
def test_what_chromium_prints_with_its_headers_and_footers(tmp_path, style):
    body = "".join(f"<p>{paragraph}</p>" for paragraph in PARAGRAPHS)
    (tmp_path / "page.html").write_text(
        f"<!doctype html><meta charset=utf-8><title>Tales</title><style>{style}</style>{body}", "utf-8"
    )
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/u",
    ]
    run("chromium", *flags, "--print-to-pdf=page.pdf", "page.html", folder=tmp_path)
    found = text_of(tmp_path / "page.pdf").split("\n\n")
    assert " ".join(found) == " ".join(PARAGRAPHS)
    # Where a full line ends a page and a sentence, nothing shows whether it ends its paragraph too.
    assert len(set(found) & set(PARAGRAPHS)) >= len(PARAGRAPHS) - 4


def test_a_pdf_gives_whole_paragraphs_without_heads_and_with_its_footnotes_last(tmp_path):
    paragraphs = stories(9, sentences=7)
    lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, 70, initial_indent="   ")]
    pages = []
    for number, start in enumerate(range(0, len(lines), 9), 1):
        body = [
            (72 + 6 * line.count(" ", 0, 2) * line.startswith(" "), 100 + 12 * row, line.strip())
            for row, line in enumerate(lines[start : start + 9])
        ]
        head = f"{number} Tales of the Wood" if number % 2 else f"Section {'ABC'[number % 3]} {number}"
        pages.append([(72, 60, head), *body, (300, 740, f"- {number} -")])
    pages[0].insert(-1, (72, 700, "1 A note on foxes.", 8))
    assert text_of(tmp_path / "a.pdf", pdf(pages)).split("\n\n") == [*paragraphs, "1 A note on foxes."]


def test_a_hyphen_at_a_line_end_stays_only_in_a_word_that_has_one(tmp_path):
    lines = ["The riverbank is a well-known place, and on the river-", "bank lives a fox that is well-", "known here."]
    text = text_of(tmp_path / "a.pdf", pdf([[(72, 100 + 12 * row, line) for row, line in enumerate(lines)]]))
    assert text == "The riverbank is a well-known place, and on the riverbank lives a fox that is well-known here."


def test_a_scan_is_named_as_one_even_with_stamped_page_numbers(tmp_path):
    with pytest.raises(LehrError, match=r"scan\.pdf is a scan with no text"):
        text_of(tmp_path / "scan.pdf", pdf([[(300, 740, "Scanned")], []], image=True))


def test_word_reads_as_with_its_changes_accepted(tmp_path):
    changed = (
        "<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr><w:r><w:t>The </w:t></w:r>"
        "<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins>"
        "<w:r><w:instrText>PAGE</w:instrText><w:tab/><w:t>word.</w:t></w:r></w:p>"
    )
    in_a_control = f"<w:sdt><w:sdtContent>{word_paragraph('Controlled.')}</w:sdtContent></w:sdt>"
    content = docx(changed + in_a_control, header1=word_paragraph("Draft"), footnotes=word_paragraph("A note."))
    assert text_of(tmp_path / "a.DOCX", content) == "The new\tword.\n\nControlled.\n\nA note."


def test_rtf_has_its_code_page_and_its_emoji(tmp_path):
    content = r"{\rtf1\ansi\ansicpg1251 \'cf\'f0\'e8\par \u-10179?\u-8704? \\par}"
    assert text_of(tmp_path / "a.rtf", content) == "При\n\n😀 \\par"


PAGE = """<!doctype html><html><head><meta charset="{}"><title>Site</title><style>p {{color: red}}</style></head><body>
<header><a href="/">Site</a></header><nav><a href="/">Home</a></nav><ul><li><a href="/a">About</a></li></ul>
<h1>Café</h1><p>It’s   open
today.<sup><a href="#1">1</a></sup></p><ul><li>Tea</li></ul><script>track()</script>
<footer>© Site</footer></body></html>"""


@pytest.mark.parametrize(
    ("declared", "saved"), [("utf-8", "utf-8"), ("iso-8859-1", "cp1252"), ("utf-16", "utf-16"), ("gbk", "utf-8-sig")]
)
def test_a_page_gives_its_main_text_in_any_encoding(tmp_path, declared, saved):
    content = PAGE.format(declared).encode(saved)
    for name, stored in (("a.html", content), ("b.htm.gz", gzip.compress(content))):
        assert text_of(tmp_path / name, stored).split() == ["Café", "It’s", "open", "today.", "Tea"]


def test_format_text_keeps_the_markup(tmp_path):
    assert text_of(tmp_path / "a.html", PAGE.format("utf-8"), format="text") == PAGE.format("utf-8")


def test_a_page_saved_as_one_file(tmp_path):
    saved = (
        'MIME-Version: 1.0\r\nContent-Type: multipart/related; type="text/html"; boundary="b"\r\n\r\n--b\r\n'
        "Content-Type: text/html\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n<p>Caf=C3=A9 =\r\ntime</p>\r\n"
        "--b\r\nContent-Type: text/css\r\n\r\np {}\r\n--b--\r\n"
    )
    assert text_of(tmp_path / "a.mhtml", saved) == "Café time"


def book(**more):
    index = (
        '<package><manifest><item id="b" href="b%20c.xhtml" media-type="application/xhtml+xml"/>'
        '<item id="a" href="a.xhtml" media-type="application/xhtml+xml"/></manifest>'
        '<spine><itemref idref="b"/><itemref idref="a"/></spine></package>'
    )
    files = {
        "META-INF/container.xml": '<container><rootfile full-path="O/index.opf"/></container>',
        "O/index.opf": index,
        "O/a.xhtml": "<html><head><title/></head><body><p>Second.</p></body></html>",
        "O/b c.xhtml": "<p>First.</p>",
    }
    return zipped(files | more)


def test_a_book_follows_its_spine(tmp_path):
    assert text_of(tmp_path / "a.epub", book()) == "First.\n\nSecond."


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", b"<html>Not found</html>", "damaged"),
        ("a.pdf", pdf([[(72, 100, "Text")]])[:200], "cut short"),
        ("a.docx", docx(word_paragraph("Text"))[:-30], "not a zip file"),
        ("a.docx", docx("<w:p>"), "tag mismatch"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(600), "password"),
        ("a.odt", zipped({"other.xml": ""}), "no item named"),
        ("a.rtf", rb"{\rtf1 Half a sen", "cut short"),
        ("a.epub", book(**{"META-INF/encryption.xml": '<e><CipherReference URI="O/a.xhtml"/></e>'}), "DRM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(LehrError, match=f"{name} cannot be read as .*{cause}"):
        text_of(tmp_path / name, content)


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch, own_worker):
    (tmp_path / "lxml.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LehrError, match="'documents' extra"):
        text_of(tmp_path / "a.html", "<p>Text</p>")
