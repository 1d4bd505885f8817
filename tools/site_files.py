"""A MkDocs hook. The site mirrors the repository, so the same relative links work in both."""

from pathlib import Path

from mkdocs.structure.files import File

PROJECT = Path(__file__).parents[1]
PATTERNS = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE",
    "docs/*",
    "examples/**/*.py",
    "examples/**/*.json",
]


def on_files(files, config):
    for found in [one for one in files if one.src_dir == config.docs_dir]:
        files.remove(found)
    for path in (path for pattern in PATTERNS for path in sorted(PROJECT.glob(pattern))):
        name = path.relative_to(PROJECT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files
