"""Converts a Markdown reply to plain text."""

import re

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

# Backslashes, entities and angle brackets are content, as in a Windows path or List<String>.
_PARSER = MarkdownIt("commonmark", {"html": False}).disable(["escape", "entity", "autolink", "code", "reference"])
_MARKUP_PATTERN = re.compile(r"[*_`#>\[~]|^\s*[-+=]", re.MULTILINE)
_SIGNED_NUMBER_PATTERN = re.compile(r"[-+>] ?\d")


def strip_markdown(reply: str, text: str) -> str:
    """Removes the markup of `reply`, except markup that it copies from `text`, such as `__init__`."""
    if not _MARKUP_PATTERN.search(reply) or _SIGNED_NUMBER_PATTERN.match(reply) or reply in text:
        return reply
    return _render_node(SyntaxTreeNode(_PARSER.parse(reply)), text).strip()


def _render_node(node: SyntaxTreeNode, text: str) -> str:
    if node.type in ("softbreak", "hardbreak"):
        return "\n"
    if not node.children:
        return "" if node.is_root or node.is_nested else node.content.strip("\n")
    parts = [_render_node(child, text) for child in node.children]
    if node.type in ("em", "strong"):
        content = "".join(parts)
        marked_content = f"{node.markup}{content}{node.markup}"
        previous = node.previous_sibling
        is_inside_word = previous and previous.type == "text" and re.search(r"[A-Za-z0-9]\Z", previous.content)
        return marked_content if is_inside_word or marked_content in text else content
    if node.type == "list_item" and node.info:  # the number can be an ordinal, as in "1. FC Köln"
        return f"{node.info}{node.markup} {' '.join(parts)}"
    return ("" if node.type in ("inline", "link", "image") else "\n").join(filter(None, parts))
