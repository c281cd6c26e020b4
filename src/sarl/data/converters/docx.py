"""Word documents."""

import io
import zipfile
from pathlib import Path

from sarl.data.converters.equations import linearize_equation
from sarl.data.converters.html import convert_html
from sarl.data.converters.sections import Document, import_library
from sarl.data.readers.limits import check_office_file_size

# The parser holds the whole XML tree in memory, at many times the size of its source.
MAX_DOCX_XML_BYTES = 64 * 2**20
_WORD_NAMESPACE = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"


def read_docx(path: Path) -> Document:
    check_office_file_size(path, MAX_DOCX_XML_BYTES)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            if "/media/" not in name:
                content = source.read(name)
                has_equations = name.endswith(".xml") and b"oMath" in content
                target.writestr(name, _replace_equations(content) if has_equations else content)
    result = import_library("mammoth").convert_to_html(file, convert_image=lambda image: [])
    return convert_html(result.value)


def _replace_equations(xml: bytes) -> bytes:
    """Replace each equation, which mammoth would drop, by a run of text."""
    etree = import_library("lxml.etree")
    root = etree.fromstring(xml, etree.XMLParser(resolve_entities=False))
    for equation in root.findall(".//{*}oMath"):
        text, parent = linearize_equation(equation), equation.getparent()
        if parent.tag.endswith("}oMathPara"):  # displayed on a line of its own
            text = f" {text} "
        equation.clear()
        equation.tag = f"{_WORD_NAMESPACE}r"
        etree.SubElement(equation, f"{_WORD_NAMESPACE}t").text = text
    etree.strip_tags(root, "{*}oMathPara")
    return bytes(etree.tostring(root, encoding="utf-8"))
