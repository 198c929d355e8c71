"""What is read of a document is what a person sees in it."""

import base64
import json
import random
import textwrap
from email.message import EmailMessage

import pytest
from data_helpers import Corpus, write
from document_helpers import RELATIONS, docx, epub, odt, pdf, relations, run, text_of, word_paragraph, zipped
from helpers import stories

from lehr.data.extraction import limits
from lehr.data.extraction import pdf as pdf_reader
from lehr.data.extraction.pdf_lines import Line
from lehr.errors import LehrError

BASE64 = base64.encodebytes(random.Random(0).randbytes(6000)).decode()
NOTE = "\n\n".join(stories(12))
LINKED = f'<p>Two leeks. {stories(1)[0]} <a href="/">More</a></p>'
MATHML = (
    "<math><mfrac><mn>1</mn><mn>2</mn></mfrac><mo>+</mo><msqrt><mn>16</mn></msqrt><mo>=</mo>"
    "<msup><mn>2</mn><mn>2</mn></msup><mfenced><mi>x</mi></mfenced></math>"
)
TEX = r"$\frac{1}{2}+\sqrt{16}=2^{2}(x)$"


def word_run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def omml(name, **children):
    inner = "".join(f"<w:{key}>{word_run(text)}</w:{key}>" for key, text in children.items())
    return f"<w:{name}><w:{name}Pr/>{inner}</w:{name}>"


EQUATION = "".join(
    [omml("f", num=1, den=2), word_run("+"), omml("rad", deg="", e=16), word_run("="), omml("sSup", e=2, sup=2)]
)
RAISED = word_run("3 × 10") + word_run("8", '<w:vertAlign w:val="superscript"/>')
RUBY = f"<w:r><w:ruby><w:rt>{word_run('えき')}</w:rt><w:rubyBase>{word_run('駅')}</w:rubyBase></w:ruby></w:r>"
DROP_CAP = f'<w:p><w:pPr><w:framePr w:dropCap="drop" w:lines="3"/></w:pPr>{word_run("S")}</w:p>'
HIDDEN_STYLE = '<w:style w:styleId="A"><w:rPr><w:vanish/></w:rPr></w:style>'
HIDDEN_STYLE += '<w:style w:styleId="B"><w:basedOn w:val="A"/></w:style>'
ODT_STYLES = (
    '<style:style style:name="up"><style:text-properties style:text-position="33% 58%"/></style:style>'
    '<style:style style:name="no"><style:text-properties text:display="none"/></style:style>'
)

MARKUP = [
    ("<p>He said “<em>no</em>”—<b>猫</b>、<a href=/>犬</a>。</p>", "He said “no”—猫、犬。"),
    ("<p><ruby>駅<rp>(</rp><rt>えき</rt><rp>)</rp></ruby>の前</p>", "駅の前"),
    ("<p>2<sup>10</sup>, e<sup>2x</sup>, H<sub>2</sub>O, the 1<sup>st</sup></p>", "2¹⁰, e^(2x), H₂O, the 1st"),
    ("<style>.c{vertical-align:super}</style><p>10<span class=c>-3</span></p>", "10⁻³"),
    ("<p>Dogs are <del>not </del><span style='display: none'>never </span>welcome.</p>", "Dogs are welcome."),
    (f"<p>So {MATHML}.</p>", f"So {TEX}."),
    (f"<p>So <span style='display:none'>{MATHML}</span><span aria-hidden=true>12</span>.</p>", f"So {TEX}."),
    ("<table><tr><td><p>1</p><td>2<tr><td><td>4</table><pre>a\n  b</pre>", "1\t2\n\t4\n\na\n  b"),
    ("<table><tr><th colspan=2>A<th>B<tr><td rowspan=2>1<td>2<td>3<tr><td>4<td>5</table>", "A\t\tB\n1\t2\t3\n\t4\t5"),
    ("<p>5 <font face=Symbol>m</font>g, <span style='font-family:Symbol'>p</span></p>", "5 μg, π"),
]


@pytest.mark.parametrize(("page", "text"), MARKUP)
def test_markup_keeps_its_meaning_in_a_page_a_book_and_a_letter(tmp_path, page, text):
    letter = EmailMessage()
    letter.set_content(page, subtype="html")
    assert text_of(tmp_path / "a.html", page) == text
    assert text_of(tmp_path / "a.epub", epub(page)) == text
    assert text_of(tmp_path / "a.eml", letter.as_bytes()) == text


@pytest.mark.parametrize(
    "body",
    [
        '<ul class="ingredients"><li>Two leeks</li></ul>',
        "<div class=WordSection1><ul type=disc><li>Two leeks</li></ul></div>",
        '<div class="menu"><p>Two leeks</p></div>',
        '<section id="search"><h2>Search</h2><p>Two leeks, <a href="/">here</a></p></section>',
        f'<form><p>Two leeks. {NOTE}</p><input name="state"></form>',
        f"<aside><p>Two leeks. {NOTE}</p></aside>",
        "</body></html><p>Two leeks</p>",
        f'<section><h2>1 A</h2>{NOTE}</section><section id="related"><h2>2 B</h2>{LINKED}</section>',
        f'<p>{NOTE}</p><div class="unavoidable research shareholder-letter">{LINKED}</div>',
        f'<article><p>{NOTE}</p><ol><li><a href="/">Two leeks</a></li></ol></article>',
        f"<blockquote>{NOTE}<footer>Two leeks</footer></blockquote>",
        "<p><font>Some text. " * 3000 + "Two leeks",
    ],
    ids=lambda body: body[:24],
)
def test_a_page_keeps_its_body_and_loses_what_is_around_it(tmp_path, body):
    around = '<nav><a href="/">Home</a></nav><div class="share-bar">Tell a friend <a href="/">now</a></div>'
    text = text_of(tmp_path / "a.html", f"<body>{around}<h1>Soup</h1><p>{stories(1)[0]}</p>{body}")
    assert "Two leeks" in text and text.startswith("Soup")


def test_a_wrong_byte_matters_only_in_the_text(tmp_path):
    assert text_of(tmp_path / "a.html", b"<script>'\xe9'</script><p>Caf\xc3\xa9</p>") == "Café"
    with pytest.raises(LehrError, match=r"b\.html, line 2.*`encoding`"):
        text_of(tmp_path / "b.html", b"<p>\nCaf\xe9</p>")


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (f"<w:p>{RAISED}</w:p>", "3 × 10⁸"),
        (f"<w:p>{RUBY}{word_run('の前')}</w:p>", "駅の前"),
        (f"<w:p><w:oMath>{EQUATION}{omml('d', e='x')}</w:oMath></w:p>", TEX),
        (word_paragraph("One.") + DROP_CAP + word_paragraph("now fell."), "One.\n\nSnow fell."),
        (f"<w:p>{word_run('a')}{word_run('b', '<w:vanish/>')}{word_run('c', '<w:strike/>')}</w:p>", "a"),
        ("<w:p>" + word_run("a", '<w:vanish w:val="0"/>') + word_run("b", '<w:rStyle w:val="B"/>') + "</w:p>", "a"),
        (f'<w:p>{word_run("5")}<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>{word_run("g")}</w:p>', "5μg"),
        (f"<w:p>{word_run('Be')}<w:r>{word_paragraph('Box.')}</w:r>{word_run('fore.')}</w:p>", "Before.\n\nBox."),
    ],
    ids=lambda value: value[-12:],
)
def test_word(tmp_path, body, text):
    assert text_of(tmp_path / "a.docx", docx(body, styles=HIDDEN_STYLE)) == text


def test_open_document(tmp_path):
    body = (
        '<text:p>10<text:span text:style-name="up">8</text:span> <text:span text:style-name="no">not </text:span>'
        "<text:ruby><text:ruby-base>駅</text:ruby-base><text:ruby-text>えき</text:ruby-text></text:ruby> "
        '<draw:frame><draw:object xlink:href="./Object 1"/></draw:frame></text:p>'
    )
    assert text_of(tmp_path / "a.odt", odt(body, ODT_STYLES, **{"Object 1/content.xml": MATHML})) == f"10⁸ 駅 {TEX}"


@pytest.mark.parametrize(
    ("code_page", "body", "text"),
    [
        (1252, rb"Dogs are {\deleted not }{\v never }{\revised now }welcome.", "Dogs are now welcome."),
        (1252, rb"{\b 10}{\super 8} and {\i H}\sub 2\nosupersub O in C:\\b", "10⁸ and H₂O in C:\\b"),
        (1252, rb'See {\field{\*\fldinst{HYPERLINK "https://example.org"}}{\fldrslt this}}.', "See this."),
        (1252, rb"\pard\dropcapli3\dropcapt1 S\par\pard now fell.", "Snow fell."),
        (1251, "Снег идёт.".encode("cp1251"), "Снег идёт."),
        (932, rb"\'83e\'83X\'83g", "テスト"),
    ],
)
def test_rtf(tmp_path, code_page, body, text):
    assert text_of(tmp_path / "a.rtf", rb"{\rtf1\ansi\ansicpg%d %b\par}" % (code_page, body)) == text


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["odt", "rtf", "epub", "html", "pdf"])
def test_the_meaning_survives_libreoffice(tmp_path, tmp_path_factory, extension):
    (tmp_path / "a.html").write_text(
        "<meta charset=utf-8><p>Light covers 3 × 10<sup>8</sup> m, and H<sub>2</sub>O.</p>"
    )
    run("pandoc", "a.html", "-o", "a.docx", folder=tmp_path)
    profile = f"-env:UserInstallation={(tmp_path_factory.getbasetemp() / 'libreoffice').as_uri()}"
    run("soffice", profile, "--headless", "--convert-to", extension, "--outdir", "out", "a.docx", folder=tmp_path)
    assert text_of(tmp_path / f"out/a.{extension}") == "Light covers 3 × 10⁸ m, and H₂O."


def test_slides_come_in_their_order_with_their_notes(tmp_path):
    def slide(text, shown=1):
        number = '<sp><ph type="sldNum"/><p><r><t>7</t></r></p></sp>'
        return f'<sld show="{shown}"><p><r><t>{text}</t></r><r><rPr baseline="30000"/><t>2</t></r></p>{number}</sld>'

    order = "".join(f'<sldId id="9" r:id="r{number}"/>' for number in (1, 2, 0))
    files = {
        "_rels/.rels": relations(("officeDocument", "ppt/index.xml")),
        "ppt/index.xml": f'<presentation xmlns:r="{RELATIONS}"><sldIdLst>{order}</sldIdLst></presentation>',
        "ppt/_rels/index.xml.rels": relations(*(("slide", f"{name}.xml") for name in "abc")),
        "ppt/_rels/b.xml.rels": relations(("notesSlide", "notes.xml")),
        **{f"ppt/{name}.xml": slide(name, int(name != "c")) for name in ("a", "b", "c", "notes")},
    }
    assert text_of(tmp_path / "a.pptx", zipped(files)) == "b²\n\nnotes²\n\na²"


def rows_of(lines, left=72):
    return [(left, 100 + 12 * row, line) for row, line in enumerate(lines)]


def test_a_pdfs_accents_and_exponents_join_their_letters(tmp_path):
    drawing = r"BT /F 10 Tf 72 600 Td [(caf\302) 600 (e, 2 ` 3 and 10)] TJ /F 7 Tf 4 Ts (8) Tj /F 10 Tf 0 Ts ( m) Tj ET"
    assert text_of(tmp_path / "a.pdf", pdf([[]], drawing=drawing)) == "café, 2 ‘ 3 and 10⁸ m"


def test_a_short_pdf_that_hyphenates_has_its_words_whole(tmp_path):
    lines = ["The council in-", "spected the foun-", "dations and com-", "plained of the Anglo-", "Saxon wall."]
    expected = "The council inspected the foundations and complained of the Anglo-Saxon wall."
    assert text_of(tmp_path / "a.pdf", pdf([rows_of(lines)])) == expected


@pytest.mark.parametrize("step", [1, 5])
@pytest.mark.parametrize("layout", ["before each line", "after each line", "apart"])
def test_line_numbers_are_no_text(tmp_path, layout, step):
    paragraph = " ".join(stories(5))
    lines = rows_of(textwrap.wrap(paragraph, 60))
    numbers = [
        [(480 if "after" in layout else 40, y, row)] * (row % step == 0) for row, (_, y, _) in enumerate(lines, 1)
    ]
    pairs = [
        [line, *number] if "after" in layout else [*number, line] for line, number in zip(lines, numbers, strict=True)
    ]
    page = [each for pair in pairs for each in pair]
    page = sorted(page) if layout == "apart" else page
    assert text_of(tmp_path / "a.pdf", pdf([page])).split() == paragraph.split()


def test_the_ranks_of_a_table_stay(tmp_path):
    names = [f"Harbour of the town of {name} in the north" for name in "ABCDEF"]
    page = [cell for row, (x, y, name) in enumerate(rows_of(names), 1) for cell in ((40, y, row), (x, y, name))]
    assert "4 Harbour of the town of D" in text_of(tmp_path / "a.pdf", pdf([page]))


@pytest.mark.slow
def test_arabic_ligatures_keep_their_order(tmp_path, tmp_path_factory):
    sentence = "لا يذهب الأولاد إلى الملاعب"
    write(tmp_path / "a.md", sentence)
    run("pandoc", "a.md", "--metadata", "dir=rtl", "--output", "a.docx", folder=tmp_path)
    profile = f"-env:UserInstallation={(tmp_path_factory.getbasetemp() / 'libreoffice').as_uri()}"
    run("soffice", profile, "--headless", "--convert-to", "pdf", "a.docx", folder=tmp_path)
    assert text_of(tmp_path / "a.pdf") == sentence


def test_ruby_above_a_pdfs_line_is_left_out():
    reading, base = Line("えき", 72, 82, 88, 5, 0.1, True), Line("駅の前", 72, 102, 98, 10, 0.1, True)
    spoken = Line("はい", 72, 92, 112, 10, 0.1, True)
    assert pdf_reader._without_ruby([reading, base, spoken]) == [base, spoken]


def glyph_numbers():
    font = (
        "<< /Type /Font /Subtype /Type0 /BaseFont /X /Encoding /Identity-H /DescendantFonts [<< /Type /Font "
        "/Subtype /CIDFontType2 /BaseFont /X /CIDSystemInfo << /Registry (Adobe) /Ordering (Identity) >> >>] >>"
    )
    codes = "".join(f"{ord(letter) - 29:04x}" for letter in "The council inspected the wall")
    return pdf([[]], font=font, drawing=f"BT /F 10 Tf 72 600 Td <{codes}> Tj ET")


def test_an_open_document_keeps_the_indent_of_a_program(tmp_path):
    body = '<text:p>if x:<text:line-break/><text:s text:c="4"/>y<text:s/>= 1</text:p>'
    assert text_of(tmp_path / "a.odt", odt(body)) == "if x:\n    y = 1"


def test_office_files_keep_symbols_and_columns_and_lose_hidden_slides(tmp_path):
    dose = (
        word_run("5 ")
        + word_run("m", '<w:rFonts w:ascii="Symbol"/>')
        + '<w:r><w:sym w:font="Symbol" w:char="F0CE"/></w:r>'
    )
    cells = f'<w:tc><w:tcPr><w:gridSpan w:val="2"/></w:tcPr><w:p>{dose}</w:p></w:tc><w:tc>{word_paragraph("B")}</w:tc>'
    assert text_of(tmp_path / "a.docx", docx(f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>")) == "5 μ∈\t\tB"
    styles = (
        '<style:style style:name="s"><style:text-properties style:font-name="Symbol1"/></style:style>'
        '<style:style style:name="h"><style:drawing-page-properties visibility="hidden"/></style:style>'
    )
    cells = '<table-cell><p style-name="s">m</p></table-cell><covered-table-cell/><table-cell>B</table-cell>'
    slides = f'<footer-decl>No</footer-decl><page><table-row>{cells}</table-row></page><page style-name="h">No</page>'
    assert text_of(tmp_path / "a.odp", odt(slides, styles)) == "μ\t\tB"


def test_a_declaration_in_a_comment_does_not_count(tmp_path):
    assert text_of(tmp_path / "a.html", "<!-- <meta charset=latin1> --><meta charset=utf-8>Café") == "Café"


def test_a_pdf_keeps_a_tables_outer_numbers_and_text_at_its_edge(tmp_path):
    rows = [(x, 70 + 30 * row, text) for row in range(3) for x, text in ((72, 1900 + row), (200, "Rain"), (400, 62))]
    assert text_of(tmp_path / "a.pdf", pdf([rows])).split() == [str(text) for _, _, text in rows]
    lines = [(20, 12, "It starts at the very top"), (20, 24, "and goes on below"), (20, 36, "to the end.")]
    assert text_of(tmp_path / "b.pdf", pdf([lines])) == " ".join(text for _, _, text in lines)


def test_mail_gives_all_that_shows_of_its_parts(tmp_path):
    around_a_photo, only_markup = EmailMessage(), EmailMessage()
    around_a_photo.set_content("Before.")
    around_a_photo.add_attachment(b"x", maintype="image", subtype="png", disposition="inline")
    around_a_photo.add_attachment("After.", disposition="inline")
    around_a_photo.add_attachment("No.", filename="a.txt")
    only_markup.set_content(" ")
    only_markup.add_alternative("<p>Rich.</p>", subtype="html")
    assert text_of(tmp_path / "a.eml", around_a_photo.as_bytes()) == "Before.\n\nAfter."
    assert text_of(tmp_path / "b.eml", b"\xef\xbb\xbf" + only_markup.as_bytes()) == "Rich."


@pytest.mark.parametrize(
    ("declared", "true", "text"),
    [
        ("us-ascii", "utf-8", "Très"),
        ("cp932", "cp932", "会議"),
        ("iso-2022-kr", "iso-2022-kr", "안녕"),
        ("latin1", "cp1252", "€"),
    ],
)
def test_mail_is_decoded_as_programs_write_it(tmp_path, declared, true, text):
    assert text_of(tmp_path / "a.eml", f"Content-Type: text/plain; charset={declared}\n\n{text}".encode(true)) == text


def test_mail_in_an_undeclared_encoding_asks_for_it(tmp_path):
    with pytest.raises(LehrError, match=r"a\.eml.*`encoding`"):
        text_of(tmp_path / "a.eml", b"To: a@example.org\n\nCaf\xe9")
    assert text_of(tmp_path / "a.eml", encoding="cp1252") == "Café"


@pytest.mark.parametrize(("ending", "gap"), [("\n", " "), ("\r\r\n", ""), ("\r", "")])
def test_subtitles_keep_what_is_said_twice(tmp_path, ending, gap):
    said = ["No!", "No!", "I <3 you > tea"]
    cues = [f"{n}\n00:00:0{2 * n},000 --> 00:00:0{2 * n},900\n{line}\n{gap}\n" for n, line in enumerate(said, 1)]
    assert text_of(tmp_path / "a.srt", "".join(cues).replace("\n", ending)) == "\n".join(said)


def letter(subject, body, **options):
    message = EmailMessage()
    message["From"], message["Subject"] = "someone@example.org", subject
    message.set_content(body, **options)
    message.add_attachment(bytes(3000), maintype="image", subtype="png")
    return message.as_bytes()


@pytest.mark.parametrize(("name", "ending"), [("all.mbox", b"\n"), ("all.mbox", b"\r"), ("Inbox", b"\r\n")])
def test_each_message_of_a_mailbox_is_a_document(tmp_path, name, ending):
    first = letter("Café", "It’s open.\n", cte="base64")
    second = letter("Поезд", "Он пришёл.\n>From here on.\n", charset="koi8-r", cte="8bit")
    mailbox = b"".join(b"From - Mon May  4 09:00:00 2020\n" + each for each in (first, second))
    write(tmp_path / "in" / name, mailbox.replace(b"\n", ending))
    write(tmp_path / "in/one.eml", letter("Tea", "At four.\n", cte="quoted-printable").replace(b"\n", b"\r\n"))
    expected = ["Café\n\nIt’s open.", "Поезд\n\nОн пришёл.\nFrom here on.", "Tea\n\nAt four."]
    assert Corpus(tmp_path, validation=0).train == expected


@pytest.mark.parametrize("programs", [0, 3])
def test_a_notebook_gives_its_cells_also_among_programs(tmp_path, programs):
    image = BASE64.replace("\n", "")
    cells = [
        {"cell_type": "markdown", "source": ["Rain ", f"![](data:image/png;base64,{image})"]},
        {"cell_type": "code", "source": "plot()", "outputs": [{"data": {"image/png": image}}]},
    ]
    write(tmp_path / "in/a.ipynb", json.dumps({"cells": cells, "metadata": {"language_info": {"name": "python"}}}))
    for number in range(programs):
        write(tmp_path / f"in/b{number}.py", f"print({number})")
    assert Corpus(tmp_path, validation=0).train[0] == "Rain ![]()\n\n```python\nplot()\n```"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_subtitles(tmp_path, encoding):
    srt = "1\r\n00:00:01,000 --> 00:00:02,000\r\n<i>Café?</i>\r\n\r\n2\r\n00:00:02,000 --> 00:00:03,000\r\n42"
    vtt = "WEBVTT\n\nNOTE no\n\n00:01.000 --> 00:02.000 align:start\n<v A>Café?\n\n00:02.000 --> 00:03.000\nCafé?\n42\n"
    for name, content in (("a.srt", srt), ("a.vtt", vtt)):
        assert text_of(tmp_path / name, content.encode(encoding)) == "Café?\n42"


def test_sidecars_are_counted_as_hidden(tmp_path):
    for name in ("a.txt", "a.txt.dvc", "a.txt:Zone.Identifier", "a.txt\uf03aZone.Identifier", "SHA256SUMS"):
        write(tmp_path / "in" / name, f"The text of {name}")
    corpus = Corpus(tmp_path, validation=0)
    assert (corpus.train, corpus.facts["dropped"]) == (["The text of a.txt"], {"hidden file": 4})


def left_out(tmp_path, name, content):
    """Build a source of a file between two others, and return what it lists of that file."""
    write(tmp_path / "in" / name, content)
    write(tmp_path / "in/0.txt", "Before.")
    write(tmp_path / "in/z.html", "<p>After.</p>")
    corpus = Corpus(tmp_path, validation=0)
    assert (corpus.train[0], corpus.train[-1]) == ("Before.", "After.")
    assert name in corpus.facts["message"]
    return json.loads((corpus.folder / "dropped.jsonl").read_text())


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.txt", BASE64, "not language"),
        ("a.docx", docx(word_paragraph(BASE64)), "not language"),
        ("a.html", "<p>" + "\ue012\ue013\ue014 " * 50, "not language"),
        ("a.pdf", glyph_numbers(), "scan with no text"),
        ("a.epub", epub("<p>Cover</p>", unlisted=[NOTE]), "most of its text is unreadable"),
        ("a.docx", docx(word_paragraph("Title"), {"word/wrapped.rtf": NOTE}), "most of its text is unreadable"),
        ("a.html", "<div>x" * 30_000, "nested too deep"),
        ("a.html", "<ul><li>x" * 3000, "nested too deep"),
        ("a.docx", docx("<w:p>" * 3000 + "</w:p>" * 3000), "nested too deep"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_cannot_be_read_truly_is_left_out_and_named(tmp_path, name, content, reason):
    assert left_out(tmp_path, name, content) == {"reason": reason, "file": name}


def test_genes_and_numbers_are_language_enough(tmp_path):
    genes = "".join(random.Random(0).choices("ACGT", k=2000)) + "\n" + "31415926" * 200
    assert text_of(tmp_path / "a.txt", genes) == genes


def test_scanned_pages_among_typed_ones_are_counted(tmp_path):
    content = pdf([rows_of(textwrap.wrap(NOTE, 60)[:20]), *[[]] * 9], image=True)
    assert left_out(tmp_path, "a.pdf", content) == {
        "reason": "page with no text",
        "file": "a.pdf",
        "pages": 9,
        "of": 10,
    }


def test_a_document_that_takes_too_long_is_left_out(tmp_path, monkeypatch):
    text_of(tmp_path / "warm.html", "<p>The worker has made its imports.</p>")
    monkeypatch.setattr(limits, "SECONDS", 0.3)
    content = docx(word_paragraph("Again and again.") * 200_000)
    assert left_out(tmp_path, "a.docx", content) == {"reason": "too slow to read", "file": "a.docx"}


def test_a_document_that_unpacks_past_the_limit_is_left_out(tmp_path):
    content = docx(word_paragraph("a" * limits.MAX_BYTES))
    assert left_out(tmp_path, "a.docx", content) == {"reason": "too large", "file": "a.docx"}


@pytest.mark.slow
def test_a_page_that_fills_the_memory_is_left_out(tmp_path):
    content = pdf([[]], drawing="0 0 m 1 1 l S\n" * 10_000_000)
    assert left_out(tmp_path, "a.pdf", content) == {"reason": "too large", "file": "a.pdf"}
