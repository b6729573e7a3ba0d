"""Where a machine-code function expects its arguments. The handler gives each a whole word."""

from __future__ import annotations

import itertools
import platform
import sys
from collections.abc import Sequence

#: There, integers on the stack take only their own width. Elsewhere each takes a word.
IS_APPLE_ARM = sys.platform == "darwin" and platform.machine() == "arm64"
ARM_INTEGER_REGISTERS = 8
INTEGER_REGISTERS = 6 if platform.machine() == "x86_64" else ARM_INTEGER_REGISTERS
WORD_BITS = 64


def shares_a_word(integer_bits: Sequence[int], *, is_apple_arm: bool) -> bool:
    """`integer_bits` are the widths of a function's integers and pointers, in order.

    A narrow one between whole words is padded to a word, so it takes two in a row to share one.
    """
    neighbours = itertools.pairwise(integer_bits[ARM_INTEGER_REGISTERS:])
    return is_apple_arm and any(max(pair) < WORD_BITS for pair in neighbours)
