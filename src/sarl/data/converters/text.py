"""Plain text and source code."""

from pathlib import Path

from sarl.data.converters.sections import CodeBlock, Document, Section, UnreadableDocumentError

# Configuration files are left out, because they often hold credentials.
SOURCE_SUFFIXES = (
    *(".c", ".cc", ".cpp", ".cs", ".go", ".h", ".hpp", ".java", ".js", ".jsx", ".kt", ".lua"),
    *(".mjs", ".php", ".proto", ".py", ".pyi", ".rb", ".rs", ".scala", ".sh", ".sql", ".swift"),
    *(".ts", ".tsx"),
)
MAX_SOURCE_LINE_CHARACTERS = 5000


def read_utf8(path: Path) -> str:
    if "\0" in (text := path.read_text(encoding="utf-8-sig")):
        raise UnreadableDocumentError("it has a NUL, as UTF-16 and binary files do")
    return text


def read_text(path: Path) -> Document:
    text = read_utf8(path).strip()
    return Document([Section([text])] if text else [])


def read_source_code(path: Path) -> Document:
    code = read_utf8(path).strip("\n")
    if max(map(len, code.split("\n"))) > MAX_SOURCE_LINE_CHARACTERS:
        raise UnreadableDocumentError(
            f"it looks minified: a line has over {MAX_SOURCE_LINE_CHARACTERS} characters"
        )
    block = CodeBlock(code, path.suffix.lower().removeprefix("."))
    return Document([Section([block])] if code.strip() else [], path.name)
