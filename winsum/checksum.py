"""Checksum framing: a frame is the XXH3-64 digest of a payload, followed by that payload.

Both encodings of the digest are stored formats. A chunk's part file has 8 raw bytes. A line of the teacher's response
cache has 16 hexadecimal characters, because a raw digest could contain a newline.
"""

import xxhash

_DIGEST_SIZE = 8  # bytes


def add_checksum(payload: bytes, *, seed: int = 0, hexadecimal: bool = False) -> bytes:
    """Returns the frame for `payload`. The frame verifies only with the same `seed`."""
    digest = xxhash.xxh3_64_digest(payload, seed=seed)
    return (digest.hex().encode() if hexadecimal else digest) + payload


def verify_checksum(frame: bytes, *, seed: int = 0, hexadecimal: bool = False) -> bytes | None:
    """Returns the payload of `frame`, or None if `frame` is truncated or corrupt."""
    payload = frame[2 * _DIGEST_SIZE if hexadecimal else _DIGEST_SIZE :]
    return payload if frame == add_checksum(payload, seed=seed, hexadecimal=hexadecimal) else None
