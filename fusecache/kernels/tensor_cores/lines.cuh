// How an operand lies in shared memory: in lines of 128 bytes.
#pragma once

namespace fc {

// Where element `column` of a line of 64 is, in bytes. Its group of 8 changes places, so that 8 lines share no bank.
FC_FUNCTION u32 swizzled(int line, int column) { return line * 128 + (column / 8 ^ line % 8) * 16 + column % 8 * 2; }

}  // namespace fc
