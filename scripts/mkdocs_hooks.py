"""MkDocs hooks that add the files outside docs/: the README, the changelog and linked sources."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}
SOURCE_LINK = re.compile(r"\]\(\.\./([^)#]+\.(?:py|yaml|toml))\)")


def on_files(files: Files, config: Any) -> Files:
    """Add `ROOT_PAGES`, and one page for each source file that the manual links to."""
    pages = {page: (ROOT / name).read_text("utf-8") for name, page in ROOT_PAGES.items()}
    for page in files.documentation_pages():
        for name in SOURCE_LINK.findall(page.content_string):
            language, source = Path(name).suffix[1:], (ROOT / name).read_text("utf-8")
            pages[f"source/{name}.md"] = f"# {name}\n\n````{language}\n{source}````\n"
    for page_name, content in pages.items():
        files.append(File.generated(config, page_name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Rewrite links between repository files as links between the site's pages."""
    markdown = SOURCE_LINK.sub(r"](source/\1.md)", markdown).replace("](docs/", "](")
    for name, page in ROOT_PAGES.items():
        markdown = markdown.replace(f"](../{name}", f"]({page}")
    return markdown
