"""Makes of an object file one piece of code and constants that runs at any address.

A plan carries such pieces, so that the op that maps them also frees them. Generated code calls nothing, and refers
only to its own constants.
"""

from __future__ import annotations

import struct

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_PROGBITS, _RELA, _ALLOCATED, _EXECUTABLE = 1, 4, 2, 4
_X86_RELATIVE, _ARM_PAGE = (2, 4), 275
_ARM_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def alignment(triple: str) -> int:
    """Of the address of a piece. Arm's code finds its constants by their pages."""
    return 64 if triple.startswith("x86_64") else 4096


def link(elf: bytes) -> bytes:
    """The piece starts with the object's function."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [_SECTION.unpack_from(elf, table + i * _SECTION.size) for i in range(count)]
    contents = [elf[offset : offset + size] for _, _, _, _, offset, size, *_ in sections]
    loaded = [i for i, (_, kind, flags, *_) in enumerate(sections) if kind == _PROGBITS and flags & _ALLOCATED]
    piece, starts = bytearray(), {}
    for i in sorted(loaded, key=lambda i: not sections[i][2] & _EXECUTABLE):
        piece += bytes(-len(piece) % 64)
        starts[i] = len(piece)
        piece += contents[i]
    for (_, kind, _, _, _, _, symbols, patched, _, _), entries in zip(sections, contents):
        for offset, rule, symbol, addend in (
            _RELOCATION.iter_unpack(entries) if kind == _RELA and patched in starts else ()
        ):
            *_, home, value, _ = _SYMBOL.unpack_from(contents[symbols], symbol * _SYMBOL.size)
            if home not in starts:
                raise ValueError("Generated code calls a library.")
            _patch(piece, starts[patched] + offset, rule, starts[home] + value + addend)
    return bytes(piece)


def _patch(piece: bytearray, place: int, rule: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", piece, place)
    if rule in _X86_RELATIVE:
        word = (address - place) % 2**32
    elif rule == _ARM_PAGE:
        pages = (address >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    else:
        word |= (address & 0xFFF) >> _ARM_OFFSET_SHIFTS[rule] << 10
    struct.pack_into("<I", piece, place, word)
