"""JSON can spell half of a surrogate pair, which is no character.

Clients in JavaScript send one when they cut a tool's output short, and models write them too. It
then comes back with every turn, so a refusal would end the conversation.
"""

import re

# An escaped backslash and a whole pair are matched only to be passed over.
_ESCAPE = re.compile(r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")


def without_half_pairs(json_text: str) -> str:
    """Each becomes U+FFFD."""
    return _ESCAPE.sub(lambda match: r"\ufffd" if match[1] else match[0], json_text)
