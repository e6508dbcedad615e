"""Sphinx's settings for `make docs`. The sources are the repository's Markdown files, as they are."""

import re
import runpy
from pathlib import Path

import minigrad

project, release = "minigrad", minigrad.__version__
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build"]

myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 4
add_module_names = toc_object_entries = False

html_theme, html_title = "furo", project
html_show_copyright = html_copy_source = False


def complete(app, name, source):
    """Give the README a table of contents, in the order of its table of pages, and the reference whole docstrings."""
    if name == root_doc:
        pages = re.findall(r"^\| \[.+?\]\((docs/.+?)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "CHANGELOG", "```\n"])
    elif name == "docs/reference":
        source[0] = runpy.run_path(Path(__file__).with_name("reference.py"))["page"](for_site=True)


def setup(app):
    app.connect("source-read", complete)
