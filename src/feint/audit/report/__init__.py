"""Run folders as a page, a spreadsheet and a notebook table. Nothing here imports torch."""
