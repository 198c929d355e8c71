"""Small documents and archives, written by hand from the formats' specifications."""

import io
import shutil
import subprocess
import tarfile
import zipfile

import pytest
from helpers import HANG_SECONDS, read_records

from lehr.params.data import Reading

WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
COURIER = "<< /Type /Font /Subtype /Type1 /BaseFont /Courier >>"
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as package:
        for name, data in files.items():
            package.writestr(name, data)
    return content.getvalue()


def tarred(files, compression=""):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=f"w:{compression}") as package:
        for name, data in files.items():
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            package.addfile(info, io.BytesIO(data))
    return content.getvalue()


def relations(*entries):
    listed = [
        f'<Relationship Id="r{number}" Type="{RELATIONS}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(entries)
    ]
    return f"<Relationships>{''.join(listed)}</Relationships>"


def docx(body, more=None, **parts):
    files = {f"word/{name}.xml": f"<w:part {WORD}>{xml}</w:part>" for name, xml in (parts | {"document": body}).items()}
    files["word/_rels/document.xml.rels"] = relations(("styles", "styles.xml"), ("aFChunk", "wrapped.rtf"))
    return zipped(files | (more or {}) | {"_rels/.rels": relations(("officeDocument", "word/document.xml"))})


def odt(body, styles="", **more):
    names = " ".join(f'xmlns:{prefix}="urn:{prefix}"' for prefix in ("text", "style", "draw", "xlink"))
    return zipped({"content.xml": f"<document {names}>{styles}<body>{body}</body></document>", **more})


def epub(*chapters, style="", unlisted=()):
    pages = {f"{number}.xhtml": page for number, page in enumerate([*chapters, *unlisted])}
    items = "".join(f'<item id="{name}" href="{name}" media-type="application/xhtml+xml"/>' for name in pages)
    spine = "".join(f'<itemref idref="{name}"/>' for name in list(pages)[: len(chapters)])
    container = '<container><rootfile full-path="index.opf"/></container>'
    index = f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>"
    return zipped({"META-INF/container.xml": container, "index.opf": index, "style.css": style, **pages})


def text_of(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    (record,) = read_records(path.name, path.parent, Reading(**options), documents=True)
    return record.text("text")


def run(program, *arguments, folder):
    if shutil.which(program) is None:
        pytest.skip(f"needs {program}")
    subprocess.run([program, *arguments], cwd=folder, check=True, capture_output=True, timeout=HANG_SECONDS)


def word_paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def pdf(pages, image=False, font=COURIER, drawing=""):
    """Each page is a list of (x, y, text) or (x, y, text, size), from the top left of a Letter page, in Courier."""
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", "", font]
    for lines in pages:
        stream = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q\n" if image else drawing
        for x, y, text, *size in lines:
            stream += f"BT /F {size[0] if size else 10} Tf {x} {792 - y} Td ({text}) Tj ET\n"
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}endstream")
        page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< {page} /Contents {len(objects)} 0 R >>")
    kids = " ".join(f"{5 + 2 * number} 0 R" for number in range(len(pages)))
    objects[1] = f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>"
    content, offsets = "%PDF-1.4\n", []
    for number, body in enumerate(objects, 1):
        offsets.append(len(content))
        content += f"{number} 0 obj\n{body}\nendobj\n"
    table = "".join(f"{offset:010d} 00000 n \n" for offset in offsets)
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(content)}\n%%EOF\n"
    return f"{content}xref\n0 {len(objects) + 1}\n0000000000 65535 f \n{table}{trailer}".encode()
