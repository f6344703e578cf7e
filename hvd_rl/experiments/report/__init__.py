"""Compares runs on one self-contained page.

`runs` reads the run folders, and `grouping` sorts them into tasks and variants. `curves`, `estimates` and
`aggregate` compute what is shown, `figures` and `verdicts` draw it, `page` assembles it, and `files` saves it.
"""
