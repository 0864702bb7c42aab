"""Unpacks a compressed file as it is read."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RATIO = 1000
_ALWAYS_ALLOWED_BYTES = 2**25
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # pzstd starts with a frame that holds no data.
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
MAGICS = tuple(_OPENERS)
ERRORS = EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError


class Bomb(Exception):
    """The file unpacks to more than honest data does."""


def unpacked(file: Any) -> io.BufferedReader:
    """Takes a seekable file that starts with one of `MAGICS`."""
    return io.BufferedReader(_Bounded(file), 2**16)


class _Bounded(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        head = file.peek(8)
        opener = next(opener for magic, opener in _OPENERS.items() if head.startswith(magic))
        self._packed, self._stream, self._size = file, opener(file, "rb"), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._size += count
        if self._size > max(_ALWAYS_ALLOWED_BYTES, MAX_RATIO * self._packed.tell()):
            raise Bomb
        return count
