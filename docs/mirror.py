"""A hook for MkDocs. The site mirrors the repository, so that each link works in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r"\]\(([^)#:]+)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")}
    linked = {
        (page.parent / one).resolve() for page in pages for one in LINK.findall(page.read_text("utf-8"))
    }
    paths = sorted(path.relative_to(ROOT).as_posix() for path in pages | linked if path.is_file())
    own = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*own, *(one for one in files if one.src_dir != config.docs_dir)])
