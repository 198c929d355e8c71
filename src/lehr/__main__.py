"""`python -m lehr` is the `lehr` command."""

from lehr.cli import main

main()
