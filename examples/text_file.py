"""The text that the language examples read."""

import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics

_BINARY = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f\ufffe]")


def read_text(path: str | None) -> str:
    """A UTF-8 or UTF-16 file, with Unix line endings. With no path, Python's own manual."""
    if path is None:
        return "\n".join(topics.values())
    data = Path(path).read_bytes()
    text = _decoded(data, _encoding(data))
    if text is None:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text, or has NULs in it; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return re.sub("\r*\n|\r", "\n", text)


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        return None
    return None if _BINARY.search(text) else text


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # NULs point to UTF-16, unless they are a few strays in what is otherwise UTF-8.
    nuls = data.count(0)
    if not nuls or (4 * nuls < len(data) and _decoded(data.replace(b"\0", b""), "utf-8")):
        return "utf-8-sig"

    def plausibility(encoding: str) -> tuple[int, int]:
        # Spaces and line ends come first, since some Chinese characters swap into ASCII letters.
        plain = data.decode(encoding, "ignore").encode("ascii", "ignore")
        return sum(map(plain.count, b" \r\n")), len(plain)

    return max("utf-16-le", "utf-16-be", key=plausibility)
