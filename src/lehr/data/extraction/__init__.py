"""From documents such as PDF and Word files to their text. The libraries are in the `documents` extra.

Read `extract` first: it hands a document to a `worker` process that has limits, and judges the text that comes back.

- `markup` turns a tree of elements into text, by a table of what each element means. `office` has the tables for Word,
  PowerPoint and OpenDocument, and `web` the one for HTML and EPUB. `packages` opens those that are zip files.
- `pdf_lines` reads a PDF's characters into lines, and `pdf` joins those into paragraphs.
- `rtf` has RTF, and `messages` has mail, notebooks and subtitles.
"""
