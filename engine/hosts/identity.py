"""What must be the same on every machine, in forms that do not depend on the machine."""

import hashlib
from importlib import metadata
from pathlib import Path

import engine
from engine.layers.decoder import Decoder
from engine.runtime.fingerprint import digest_of, sample_file

_SHOWN_BYTES = 6


def software_version() -> str:
    """With a digest of the code, since a checkout changes without a new version."""
    try:
        release = metadata.version("windlass-engine")
    except metadata.PackageNotFoundError:
        release = "from source"
    home = Path(engine.__file__).parent
    sources = sorted(home.rglob("*.py"), key=lambda path: path.parts)
    code = "".join(path.read_text(encoding="utf-8-sig") for path in sources)
    return f"{release} ({hashlib.blake2b(code.encode(), digest_size=_SHOWN_BYTES).hexdigest()})"


def model_digest(decoder: Decoder) -> str:
    """Of the layers' description and of samples of their files, wherever those lie."""
    return digest_of(decoder, sample_file)[:_SHOWN_BYTES].hex()
