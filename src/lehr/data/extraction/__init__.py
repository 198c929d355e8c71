"""From PDF, Word, OpenDocument, RTF, EPUB and HTML files to their text. The libraries are in the `documents` extra.

Read `extract` first: it picks the reader and explains its failures. `office` has the word processors' formats, `web`
has HTML and EPUB, and `pdf` has PDF. `zipped_xml` opens the formats that are zip files, within limits.
"""
