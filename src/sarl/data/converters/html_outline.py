"""Find the sections of a page: its headings, and the definitions of its terms."""

from dataclasses import replace
from typing import Any

from sarl.data.converters.sections import (
    HEADING_TAGS,
    Section,
    get_text,
    import_library,
    shorten_term,
)

_OWN_ANCHORS = ".//@id | .//a/@name"
# The id of the element that a heading opens, or an empty anchor just before the heading.
_ADJACENT_ANCHORS = (
    "self::*[not(preceding-sibling::*[normalize-space()][1])]/../@id"
    " | preceding-sibling::*[1][not(normalize-space())]/@*[name() = 'id' or name() = 'name']"
)


class Outline:
    """Replaces each heading and term of `content` by `marker`, which starts the next section.

    Attributes:
        sections: One for the text before the first marker, then one for each marker. They have
            no blocks yet.
        heading_levels: Maps the index of each section that a heading starts to its level.
    """

    def __init__(self, content: Any, marker: str) -> None:
        self.sections, self.heading_levels = [Section()], dict[int, int]()
        self._marker, self._headings = marker, list[tuple[int, str]]()
        self._terms, self._term_indices, enclosing_sections = set[Any](), list[int](), []
        tags = (*HEADING_TAGS, "dd", "details", "a")
        etree = import_library("lxml.etree")
        for event, element in [*etree.iterwalk(content, ("start", "end"), tags)]:
            if element.tag in ("dd", "details") and event == "start":
                enclosing_sections.append(self.sections[-1])
                self._start_definition(element)
            elif element.tag in ("dd", "details"):
                section = enclosing_sections.pop()
                element.append(self._create_marker(element))
                self.sections.append(replace(section, term=shorten_term(section.term), links=[]))
            elif event == "start" and element.tag == "a":
                if element.get("href") and (text := get_text(element)):
                    self.sections[-1].links.append((text, element.get("href")))
            elif event == "start" and (text := get_text(element)):
                self._start_heading(element, text)
        for term in self._terms:  # only now, because a term may have several definitions
            term.drop_tree()

    def fill_empty_sections(self) -> None:
        """Make a term or heading its own text, where it would otherwise be in no passage."""
        for index in self._term_indices:
            if not (section := self.sections[index]).blocks and section.term:
                section.blocks, section.term = [section.term], ""
        for index, level in self.heading_levels.items():
            is_last = index + 1 == len(self.sections)
            has_subsection = not is_last and self.heading_levels.get(index + 1, 7) > level
            if not (section := self.sections[index]).blocks and not has_subsection:
                section.blocks = [section.headings[-1]]

    def _create_marker(self, element: Any) -> Any:
        marker = element.makeelement("p")
        marker.text = self._marker
        return marker

    def _start_heading(self, heading: Any, text: str) -> None:
        level = self.heading_levels[len(self.sections)] = int(heading.tag[1])
        self._headings = [*(entry for entry in self._headings if entry[0] < level), (level, text)]
        anchors = heading.xpath(_OWN_ANCHORS) or heading.xpath(_ADJACENT_ANCHORS)
        headings = tuple(text for _, text in self._headings)
        self.sections.append(Section(headings=headings, anchor=str(anchors[0]) if anchors else ""))
        heading.addprevious(self._create_marker(heading))
        heading.drop_tree()

    def _start_definition(self, definition: Any) -> None:
        parent, terms = self.sections[-1], definition.findall("summary")
        if definition.tag == "dd":
            for sibling in definition.itersiblings(preceding=True):
                if sibling.tag == "dt":
                    terms.insert(0, sibling)
                elif terms:
                    break
        anchors = [a for term in terms for a in term.xpath(_OWN_ANCHORS)]
        self._term_indices.append(len(self.sections))
        self.sections.append(
            Section(
                headings=(*parent.headings, *filter(None, [shorten_term(parent.term)])),
                anchor=str(anchors[0]) if anchors else parent.anchor,
                term=", ".join(filter(None, map(get_text, terms))).removesuffix(":"),
            )
        )
        self._terms.update(terms)
        marker = self._create_marker(definition)
        marker.tail, definition.text = definition.text, None
        definition.insert(0, marker)
