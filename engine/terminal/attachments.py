"""Images in the chat's messages. They are kept inline, so that a saved chat needs no other file."""

import base64
from pathlib import Path
from typing import Any, TypeAlias

from engine.checkpoint.files import read_bytes

Part: TypeAlias = dict[str, str]
Content: TypeAlias = str | list[Part]
Messages: TypeAlias = list[dict[str, Any]]


def image_part(path: Path) -> Part:
    return {"type": "image", "image": f"data:;base64,{base64.b64encode(read_bytes(path)).decode()}"}


def compose(unanswered: Content | None, images: list[Part], text: str) -> Content:
    """A user's message. Its images come first, as the models were trained."""
    if isinstance(unanswered, list):
        images = [*(part for part in unanswered if part["type"] == "image"), *images]
    if unanswered is not None:
        text = f"{text_in(unanswered)}\n\n{text}"
    return [*images, {"type": "text", "text": text}] if images else text


def text_in(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def is_content(value: object) -> bool:
    def is_part(part: object) -> bool:
        if not (isinstance(part, dict) and part.get("type") in ("text", "image")):
            return False
        return isinstance(part.get(part["type"]), str)

    return isinstance(value, str) or (isinstance(value, list) and all(map(is_part, value)))
