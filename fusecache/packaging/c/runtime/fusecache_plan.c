/* Chooses the code for one call of a kernel, and works out its launches. */
#include "fusecache_memo.h"

static bool all_hold(fc_frame *frame, fc_range guards) {
  for (int32_t i = 0; i < guards.count; ++i)
    if (!remembered_size(frame, frame->kernel->words[guards.first + i])) return false;
  return true;
}

static int find_geometry(fc_frame *frame, const fc_choice *choice, fc_geometry *geometry) {
  const int32_t *const formulas = frame->kernel->words + choice->geometry.first;
  const int64_t grid = remembered_size(frame, formulas[0]);
  geometry->grid = grid > INT32_MAX ? UINT32_MAX : (uint32_t)grid; /* refused only if this choice is made */
  geometry->block_x = (uint32_t)remembered_size(frame, formulas[1]), geometry->block_y = (uint32_t)remembered_size(frame, formulas[2]);
  geometry->shared = (uint32_t)remembered_size(frame, formulas[3]), geometry->cluster = (uint32_t)remembered_size(frame, formulas[4]);
  return frame->names.has_failed || grid < 0 ? fc_too_large() : (int)FC_OK;
}

/* Guards on the width of indices take strides to be positive. With a negative one they must hold for `magnitudes` too. */
static int can_run(fc_plan *plan, fc_frame *frame, fc_frame *magnitudes, const fc_choice *choice, bool *can) {
  const fc_kernel *const kernel = frame->kernel;
  *can = all_hold(frame, choice->guards) && (!frame->has_negative_stride || all_hold(magnitudes, choice->guards));
  if (frame->names.has_failed || magnitudes->names.has_failed) return fc_too_large();
  if (!*can || choice->kind != FC_LAUNCH || remembered_size(frame, kernel->words[choice->geometry.first + 4]) <= 1) return FC_OK;
  fc_geometry geometry;
  FC_TRY(find_geometry(frame, choice, &geometry));
  return geometry.grid ? fc_cluster_fits(plan, choice->target, &geometry, can) : (int)FC_OK;
}

/* The first variant whose guards hold and that has a choice for every step, with the first such choices. */
static int choose(fc_plan *plan, fc_frame *frame, const fc_variant **chosen, const fc_choice ***choices) {
  const fc_kernel *const kernel = frame->kernel;
  fc_frame magnitudes = *frame;
  magnitudes.memo = NULL;
  if (frame->has_negative_stride) {
    if (!(magnitudes.names.sizes = (int64_t *)fc_take(plan, (size_t)kernel->name_count, sizeof(int64_t)))) return FC_OUT_OF_MEMORY;
    for (int32_t i = 0; i < kernel->name_count; ++i) {
      const int64_t size = frame->names.sizes[i];
      magnitudes.names.sizes[i] = size == INT64_MIN ? INT64_MAX : size < 0 ? -size : size;
    }
  }
  const int32_t *const own = kernel->words + frame->chosen->archs.first + 4 * plan->arch;
  for (*chosen = kernel->variants + own[0]; *chosen < kernel->variants + own[0] + own[1]; ++*chosen) {
    bool can = all_hold(frame, (*chosen)->guards);
    const int32_t *const steps = kernel->words + (*chosen)->steps.first, count = can ? (*chosen)->steps.count / 2 : 0;
    if (!(*choices = (const fc_choice **)fc_take(plan, (size_t)count, sizeof **choices))) return FC_OUT_OF_MEMORY;
    for (int32_t step = 0; can && step < count; ++step) {
      can = false;
      for (int32_t i = 0; !can && i < steps[2 * step + 1]; ++i)
        FC_TRY(can_run(plan, frame, &magnitudes, (*choices)[step] = kernel->choices + steps[2 * step] + i, &can));
    }
    if (frame->names.has_failed) return fc_too_large();
    if (can) return FC_OK;
  }
  return fc_fail(FC_NO_CODE, "the bundle has no variant for these arguments");
}

static int lay_out_map(fc_frame *frame, const fc_parameter *parameter, unsigned char *place) {
  const int32_t *const formulas = frame->kernel->words + parameter->map.first, rank = parameter->map.count / 3;
  fc_map_layout layout;
  memset(&layout, 0, sizeof layout);
  layout.start = (uint64_t)remembered_size(frame, formulas[0]), layout.rank = (uint32_t)rank;
  for (int dim = 0; dim < rank; ++dim) {
    layout.sizes[dim] = (uint64_t)remembered_size(frame, formulas[1 + dim]);
    if (dim) layout.strides[dim - 1] = (uint64_t)remembered_size(frame, formulas[rank + dim]);
    layout.box[dim] = (uint32_t)remembered_size(frame, formulas[2 * rank + dim]);
    if ((layout.sizes[dim] - 1) >> 40 || (dim && (layout.strides[dim - 1] - 1) >> 40)) return fc_too_large();
  }
  memcpy(place, &layout, sizeof layout);
  return FC_OK;
}

static void pack_number(fc_frame *frame, const fc_parameter *parameter, unsigned char *place) {
  fc_names names = frame->names;
  fc_number number = {0, 0};
  frame->kernel->number_formulas[parameter->source](&names, &number);
  frame->has_bad_numbers |= names.has_failed;
  const float single = (float)number.real;
  const void *const bits = parameter->kind == FC_WHOLE ? (const void *)&number.whole
                           : parameter->bytes == 4     ? (const void *)&single
                                                       : (const void *)&number.real;
  memcpy(place, bits, (size_t)parameter->bytes); /* hosts of NVIDIA's GPUs are little-endian */
}

static int pack_size(fc_frame *frame, const fc_parameter *parameter, unsigned char *place) {
  const int64_t size = remembered_size(frame, parameter->source);
  if (parameter->bytes == 8) return memcpy(place, &size, 8), FC_OK;
  const int64_t count = (int64_t)1 << 8 * parameter->bytes, low = parameter->kind == FC_SIGNED_SIZE ? -count / 2 : 0;
  if (size < low || size >= low + count) return fc_too_large();
  memcpy(place, &size, parameter->bytes == 4 ? 4 : (size_t)parameter->bytes);
  return FC_OK;
}

static int add_launch(fc_plan *plan, fc_frame *frame, const fc_choice *choice) {
  fc_geometry geometry;
  FC_TRY(find_geometry(frame, choice, &geometry));
  if (!geometry.grid) return FC_OK;
  if (geometry.grid > INT32_MAX)
    return fc_fail(FC_BAD_CALL, "the tensors are too large: they need %lld blocks, and a launch has %d",
                   (long long)remembered_size(frame, frame->kernel->words[choice->geometry.first]), INT32_MAX);
  fc_step *const step = fc_add_step(plan, FC_LAUNCH);
  if (!step || !(step->parameters = (unsigned char *)fc_take(plan, (size_t)choice->bytes, 1))) return FC_OUT_OF_MEMORY;
  step->frame = frame, step->choice = choice, step->geometry = geometry;
  for (int32_t i = 0; i < choice->parameters.count; ++i) {
    const fc_parameter *const parameter = frame->kernel->parameters + choice->parameters.first + i;
    unsigned char *const place = step->parameters + parameter->offset;
    if (parameter->kind == FC_SIGNED_SIZE || parameter->kind == FC_UNSIGNED_SIZE) FC_TRY(pack_size(frame, parameter, place));
    if (parameter->kind == FC_WHOLE || parameter->kind == FC_REAL) pack_number(frame, parameter, place);
    if (parameter->kind == FC_LEADING) memcpy(place, frame->leading[parameter->source], sizeof *frame->leading);
    if (parameter->kind == FC_TENSOR_MAP) FC_TRY(lay_out_map(frame, parameter, place));
  }
  return frame->names.has_failed ? fc_too_large() : fc_prepare(plan, choice->target, &geometry, &step->function);
}

static int add_fill(fc_plan *plan, fc_frame *frame, const fc_choice *choice) {
  const int64_t count = remembered_size(frame, frame->kernel->words[choice->geometry.first]);
  if (frame->names.has_failed || count <= 0) return count ? fc_too_large() : (int)FC_OK;
  fc_step *const step = fc_add_step(plan, FC_FILL);
  if (!step) return FC_OUT_OF_MEMORY;
  step->choice = choice, step->to = (uint64_t)frame->buffers[choice->target], step->count = (uint64_t)count;
  return FC_OK;
}

int fc_plan_steps(fc_plan *plan, fc_frame *frame) {
  const fc_kernel *const kernel = frame->kernel;
  for (int32_t slot = 0; slot < kernel->argument_count; ++slot)
    if (fc_is_written(frame, slot) && fc_overlaps_itself(frame->tensors + slot))
      return fc_fail(FC_BAD_CALL, "argument '%s': expected a tensor that can be written, got one whose elements share memory",
                     kernel->arguments[slot].name);
  const fc_variant *variant = NULL;
  const fc_choice **choices = NULL;
  frame->memo = memo_for(frame);
  FC_TRY(choose(plan, frame, &variant, &choices));
  if (!(frame->buffers = (int64_t *)fc_take(plan, (size_t)variant->buffers.count, sizeof(int64_t)))) return FC_OUT_OF_MEMORY;
  for (int32_t i = 0; i < variant->buffers.count; ++i) {
    const int64_t bytes = remembered_size(frame, kernel->words[variant->buffers.first + i]);
    if (frame->names.has_failed || bytes < 0 || bytes > FC_MAX_BYTES - frame->workspace_bytes) return fc_too_large();
    frame->buffers[i] = frame->workspace_bytes, frame->workspace_bytes += fc_aligned(bytes);
  }
  for (int32_t step = 0; step < variant->steps.count / 2; ++step)
    FC_TRY((choices[step]->kind == FC_FILL ? add_fill : add_launch)(plan, frame, choices[step]));
  return FC_OK;
}

int fc_check_room(const fc_frame *frame, const fc_room *room, int64_t bytes) {
  const uint64_t start = (uintptr_t)room->address;
  if (room->needed) *room->needed = (size_t)bytes;
  if (room->needed || !bytes) return FC_OK;
  if (!start || start % FC_WORKSPACE_ALIGNMENT || room->bytes < (size_t)bytes)
    return fc_fail(FC_BAD_CALL, "expected a workspace of %lld bytes at a multiple of %d, got %zu at %p", (long long)bytes,
                   FC_WORKSPACE_ALIGNMENT, room->bytes, room->address);
  const int64_t one = 1;
  const fc_tensor workspace = {true, 0, 1, &bytes, &one, start, 0, bytes};
  for (int32_t slot = 0; slot < frame->kernel->argument_count; ++slot)
    if (fc_share_memory(&workspace, frame->tensors + slot))
      return fc_fail(FC_BAD_CALL, "the workspace overlaps '%s'", frame->kernel->arguments[slot].name);
  return FC_OK;
}

static bool may_alias(const fc_plan *plan, const fc_frame *frame, int32_t written, int32_t other) {
  const int32_t *const own = frame->kernel->words + frame->chosen->archs.first + 4 * plan->arch;
  const int32_t *const pairs = frame->kernel->words + own[2];
  for (int32_t i = 0; i < own[3]; i += 2)
    if (pairs[i] == written && pairs[i + 1] == other) return true;
  return false;
}

/* Marks the inputs that are outputs too, and that the kernel still needs once it writes. */
static int check_overlap(const fc_plan *plan, const fc_frame *frame, bool *is_copied) {
  const fc_kernel *const kernel = frame->kernel;
  for (int32_t slot = 0; slot < kernel->argument_count; ++slot) {
    for (int32_t other = 0, count = fc_is_written(frame, slot) ? kernel->argument_count : 0; other < count; ++other) {
      const fc_tensor *const ours = frame->tensors + slot, *const theirs = frame->tensors + other;
      if (other == slot || !fc_share_memory(ours, theirs) || (other < slot && fc_is_written(frame, other))) continue;
      const char *const name = kernel->arguments[slot].name, *const other_name = kernel->arguments[other].name;
      if (!fc_same_layout(ours, theirs))
        return fc_fail(FC_BAD_CALL, "argument '%s' is written, and partly overlaps '%s'; pass separate tensors", name, other_name);
      if (may_alias(plan, frame, slot, other)) continue;
      if (slot < kernel->input_count || fc_is_written(frame, other))
        return fc_fail(FC_BAD_CALL, "argument '%s' is the same tensor as '%s', which this kernel still needs after it starts "
                       "to write; pass separate tensors", name, other_name);
      is_copied[other] = true;
    }
  }
  return FC_OK;
}

/* Has the launches read a copy in the workspace, with the same strides and alignment. */
static int copy_first(fc_plan *plan, fc_tensor *tensor, uint64_t place) {
  fc_step *const step = (fc_step *)fc_take(plan, 1, sizeof *step);
  if (!step) return FC_OUT_OF_MEMORY;
  step->kind = FC_COPY, step->from = tensor->address + (uint64_t)tensor->low, step->count = (uint64_t)(tensor->high - tensor->low);
  step->to = place + step->from % FC_ALIGNMENT;
  step->next = plan->first, plan->first = step;
  tensor->address = step->to - (uint64_t)tensor->low;
  return FC_OK;
}

static int64_t copy_bytes(const fc_tensor *tensor) { return fc_aligned(tensor->high - tensor->low + FC_ALIGNMENT); }

static int call(fc_plan *plan, const fc_kernel *kernel, const fc_value *values, const fc_room *room) {
  fc_frame frame;
  int device = 0;
  FC_TRY(fc_read_values(plan, kernel, values, &device, &frame));
  FC_TRY(fc_enter(plan, device, room->stream));
  FC_TRY(fc_bind(plan, &frame));
  FC_TRY(fc_plan_steps(plan, &frame));
  bool *const is_copied = (bool *)fc_take(plan, (size_t)kernel->input_count, sizeof(bool));
  FC_TRY(is_copied ? check_overlap(plan, &frame, is_copied) : (int)FC_OUT_OF_MEMORY);
  FC_TRY(fc_check_numbers(&frame));
  int64_t bytes = frame.workspace_bytes;
  for (int32_t slot = 0; slot < kernel->input_count; ++slot)
    if (is_copied[slot] && (bytes += copy_bytes(frame.tensors + slot)) > FC_MAX_BYTES) return fc_too_large();
  FC_TRY(fc_check_room(&frame, room, bytes));
  plan->scratch = frame.workspace_bytes ? (uintptr_t)room->address : 0;
  for (int32_t slot = kernel->input_count - 1; slot >= 0; --slot)
    if (is_copied[slot]) {
      bytes -= copy_bytes(frame.tensors + slot);
      FC_TRY(copy_first(plan, frame.tensors + slot, (uintptr_t)room->address + (uint64_t)bytes));
    }
  return room->needed ? (int)FC_OK : fc_issue(plan);
}

int fc_call(const fc_kernel *kernel, const fc_value *values, fc_room room) {
  fc_plan plan;
  fc_open(&plan);
  return fc_close(&plan, call(&plan, kernel, values, &room), kernel->name);
}
