"""What lehr reads of other people's documents, beside independent readers.

files FOLDER   the words that lehr shares with pdftotext (PDF) and with LibreOffice (the other formats)
pages FOLDER   trafilatura's labelled web pages: FOLDER is the `tests` of its repository
"""

import json
import re
import subprocess
import tempfile
import time
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

from common import parser, table

from lehr.data.io.files import list_files
from lehr.data.records import Reader
from lehr.errors import LehrError


def lehr_text(file):
    records = Reader(None, documents=True).all(list_files(file.name, file.parent))
    return "\n\n".join(record.text("text") for record in records)


def words(text):
    return Counter(re.findall(r"[^\W\d_]{2,}", unicodedata.normalize("NFKC", text).lower()))


def pdftotext(file):
    return subprocess.run(["pdftotext", file, "-"], capture_output=True, text=True, errors="replace").stdout


def files(folder):
    """LibreOffice prints each file as a PDF, since its plain text lacks notes, text boxes and slides."""
    shares = defaultdict(list)
    for extension in ("pdf", "docx", "odt", "rtf", "pptx", "odp"):
        with tempfile.TemporaryDirectory() as scratch:
            found = sorted(folder.glob(f"*.{extension}"))
            if found and extension != "pdf":
                command = ["soffice", "--headless", "--convert-to", "pdf", "--outdir", scratch, *found]
                subprocess.run(command, check=True, capture_output=True)
            for file in found:
                theirs = words(pdftotext(file if extension == "pdf" else Path(scratch, f"{file.stem}.pdf")))
                if theirs.total() < 20:
                    continue
                try:
                    ours = words(lehr_text(file))
                except LehrError as error:
                    print(error)
                    continue
                shared = (ours & theirs).total()
                shares[extension].append((shared, theirs.total(), ours.total()))
                if shared < 0.9 * max(ours.total(), theirs.total()):
                    print(file.name, "lacks", (theirs - ours).most_common(6), "adds", (ours - theirs).most_common(6))
    rows = []
    for extension, counts in shares.items():
        shared, theirs, ours = map(sum, zip(*counts, strict=True))
        rows.append([extension, len(counts), f"{shared / theirs:.1%}", f"{shared / ours:.1%}"])
    table(["format", "files", "of their words, lehr has", "of lehr's words, they have"], rows)


def pages(folder):
    """Each page has some passages that its text should have, and some that it should not."""
    labels = json.loads((folder / "evaldata.json").read_text(encoding="utf-8")).values()
    kept = clutter = wanted = without_any = 0
    started = time.perf_counter()
    for page in labels:
        file = next(path for path in (folder / "cache" / page["file"], folder / "eval" / page["file"]) if path.exists())
        try:
            text = " ".join(lehr_text(file).split())
        except LehrError as error:
            print(error)
            text = ""
        has, has_not = ([" ".join(each.split()) in text for each in page[key]] for key in ("with", "without"))
        kept, clutter, wanted = kept + sum(has), clutter + sum(has_not), wanted + len(has)
        if not any(has):
            without_any += 1
            print(file.name, "keeps none of its passages")
    precision, recall = kept / (kept + clutter), kept / wanted
    figures = [f"{each:.3f}" for each in (precision, recall, 2 * precision * recall / (precision + recall))]
    row = [len(labels), *figures, without_any, f"{time.perf_counter() - started:.0f}"]
    table(["pages", "precision", "recall", "F", "pages with none", "seconds"], [row])


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("command", choices=["files", "pages"])
    flags.add_argument("folder", type=Path)
    arguments = flags.parse_args()
    globals()[arguments.command](arguments.folder)
