/* Remembers, for each thread, what the formulas of its latest calls came to. Those of a product take a microsecond.
 *
 * A formula depends on the call's sizes alone, so calls with the same sizes ask for the same ones in the same order.
 */
#pragma once

#include "fusecache_runtime.h"

enum { MEMO_BITS = 4, MEMO_SIZES = 64, MEMO_VALUES = 128 };

struct fc_memo {
  const fc_kernel *kernel;
  int32_t count, next; /* of the values */
  int64_t sizes[MEMO_SIZES], values[MEMO_VALUES];
  int32_t formulas[MEMO_VALUES];
};

/* It may take the place of another, and so serves until the thread plans its next kernel. NULL for too many sizes. */
static inline struct fc_memo *memo_for(const fc_frame *frame) {
  static __thread struct fc_memo memos[1 << MEMO_BITS];
  const int32_t count = frame->kernel->name_count;
  if (count > MEMO_SIZES) return NULL;
  uint64_t hash = (uintptr_t)frame->kernel;
  for (int32_t i = 0; i < count; ++i) hash = hash * 33 + (uint64_t)frame->names.sizes[i];
  struct fc_memo *const memo = memos + (hash * 0x9e3779b97f4a7c15u >> (64 - MEMO_BITS));
  const size_t bytes = (size_t)count * sizeof(int64_t);
  if (memo->kernel != frame->kernel || memcmp(memo->sizes, frame->names.sizes, bytes)) {
    memo->kernel = frame->kernel, memo->count = 0;
    memcpy(memo->sizes, frame->names.sizes, bytes);
  }
  memo->next = 0;
  return memo;
}

/* As `fc_size`. Another dtype, GPU or context may ask for other formulas, which then replace the rest. */
static inline int64_t remembered_size(fc_frame *frame, int32_t formula) {
  struct fc_memo *const memo = frame->memo;
  if (memo && memo->next < memo->count && memo->formulas[memo->next] == formula) return memo->values[memo->next++];
  const int64_t value = fc_size(frame, formula);
  if (memo && memo->next < MEMO_VALUES && !frame->names.has_failed) {
    memo->formulas[memo->next] = formula, memo->values[memo->next] = value;
    memo->count = ++memo->next;
  }
  return value;
}
