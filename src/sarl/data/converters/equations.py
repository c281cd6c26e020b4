"""Linear text for an equation in MathML or in Word's OMML."""

import re
from typing import Any

# The template of each element, whose operands are its children in order.
_TEMPLATES = {
    **dict.fromkeys(("mfrac", "f"), "{0}/{1}"),
    **dict.fromkeys(("msup", "sSup", "mover", "limUpp"), "{0}^{1}"),
    **dict.fromkeys(("msub", "sSub", "munder", "limLow"), "{0}_{1}"),
    **dict.fromkeys(("msubsup", "sSubSup", "munderover"), "{0}_{1}^{2}"),
    "sPre": "_{0}^{1} {2}",
    "mroot": "{0}^(1/{1})",
}
# What separates the children of each element.
_SEPARATORS = {
    **dict.fromkeys(("mtable", "m", "eqArr"), "; "),
    **dict.fromkeys(("mtr", "mr"), ", "),
    "func": " ",
}


def parenthesize(operand: str) -> str:
    """Return `operand` in parentheses, unless it is one number or one name."""
    is_atom = re.fullmatch(r"[-\u2212]?([\d.]+|[^\W\d]+|\W)|\([^()]*\)", operand)
    return operand if is_atom else f"({operand})"


def linearize_equation(element: Any) -> str:
    """Return the text of an lxml `element`, such as `(a+b)/2` or `10^6`."""
    name = _get_local_name(element)
    operands = [
        linearize_equation(child)
        for child in element.iterchildren("{*}*")
        if not re.fullmatch(r".*Pr|annotation.*", _get_local_name(child))
    ]
    if not operands:
        return str(element.text or "").strip()
    if name in _TEMPLATES:
        return _TEMPLATES[name].format(*map(parenthesize, operands), "", "")
    if name == "msqrt" or (name == "rad" and not any(operands[:-1])):
        return f"sqrt({''.join(operands)})"
    if name == "rad":
        return f"{parenthesize(operands[-1])}^(1/{parenthesize(operands[0])})"
    if name == "d":
        start, end = _get_property(element, "begChr", "("), _get_property(element, "endChr", ")")
        return start + _get_property(element, "sepChr", "|").join(operands) + end
    if name == "nary":
        *limits, body = operands
        scripts = (mark + parenthesize(x) for mark, x in zip("_^", limits, strict=False) if x)
        return f"{_get_property(element, 'chr', '∫')}{''.join(scripts)} {body}"
    return _SEPARATORS.get(name, "").join(operands)


def _get_local_name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _get_property(element: Any, name: str, default: str) -> str:
    """Return the value of an OMML property, which is in the element's first child."""
    return str(next(iter(element.xpath("*[1]/*[local-name()=$name]/@*", name=name)), default))
