/* The tables that describe kernels and models, and the parts of the runtime that read them. It is all C11 and C++11.
 *
 * A call is first planned, which checks everything and touches no memory of the GPU, and then launched. Threads share
 * nothing but loaded code, so calls need no lock.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "fusecache_names.h"

#ifdef __cplusplus
#define FC_EXPORTED extern "C" __attribute__((visibility("default")))
#else
#define FC_EXPORTED __attribute__((visibility("default")))
#endif

#pragma GCC visibility push(hidden)

/* So that several exports can be linked into one program. */
#define fc_allocate FC_OWN(allocate)
#define fc_bind FC_OWN(bind)
#define fc_bind_model FC_OWN(bind_model)
#define fc_bundle FC_OWN(bundle)
#define fc_call FC_OWN(call)
#define fc_call_model FC_OWN(call_model)
#define fc_check_room FC_OWN(check_room)
#define fc_close FC_OWN(close)
#define fc_cluster_fits FC_OWN(cluster_fits)
#define fc_describe FC_OWN(describe)
#define fc_dtypes FC_OWN(dtypes)
#define fc_enter FC_OWN(enter)
#define fc_fail FC_OWN(fail)
#define fc_free FC_OWN(free)
#define fc_free_model FC_OWN(free_model)
#define fc_issue FC_OWN(issue)
#define fc_message FC_OWN(message)
#define fc_open FC_OWN(open)
#define fc_overlaps_itself FC_OWN(overlaps_itself)
#define fc_plan_steps FC_OWN(plan_steps)
#define fc_prefixed FC_OWN(prefixed)
#define fc_preload FC_OWN(preload)
#define fc_prepare FC_OWN(prepare)
#define fc_read_values FC_OWN(read_values)
#define fc_same_layout FC_OWN(same_layout)
#define fc_set_contiguous FC_OWN(set_contiguous)
#define fc_shapes FC_OWN(shapes)
#define fc_share_memory FC_OWN(share_memory)
#define fc_show FC_OWN(show)
#define fc_take FC_OWN(take)
#define fc_tvm_ffi_call FC_OWN(tvm_ffi_call)

enum { FC_OK, FC_BAD_CALL, FC_NO_CODE, FC_DEVICE_ERROR, FC_OUT_OF_MEMORY };
enum { FC_MAX_RANK = 64, FC_MAX_LEADING = 8, FC_MAX_MAP_DIMS = 5, FC_ALIGNMENT = 16, FC_WORKSPACE_ALIGNMENT = 256 };
#define FC_MAX_BYTES ((int64_t)1 << 59) /* of a tensor or a workspace, so that sums of a few cannot overflow */

#define FC_TRY(call)                \
  do {                              \
    const int fc_failed = (call);   \
    if (fc_failed) return fc_failed; \
  } while (0)

/* Formulas. One that overflows, or that Python would raise an error for, sets `has_failed`. */

__extension__ typedef __int128 fc_wide;
__extension__ typedef unsigned __int128 fc_unsigned_wide;

typedef struct {
  fc_wide whole;
  double real;
} fc_number;

typedef struct {
  int64_t *sizes;           /* by the numbers that the tables give to names. The first counts the multiprocessors */
  const fc_number *numbers; /* by slot */
  bool has_failed;
} fc_names;

typedef int64_t (*fc_size_formula)(fc_names *);
typedef void (*fc_number_formula)(fc_names *, fc_number *);

/* Tables. They hold positions rather than pointers, which the loader would have to relocate. */

typedef struct {
  int32_t first, count;
} fc_range;

enum { FC_TENSOR, FC_FLOAT, FC_INT, FC_SIZE, FC_FLAG };
enum { FC_ADDRESS, FC_FOLDS, FC_SIZES }; /* a tensor's names. Its strides follow its sizes */

typedef struct {
  const char *name, *text;
  int32_t kind, variable; /* -1 for no type variable */
  int32_t dtypes;         /* a bit for each that it may have */
  bool is_leading, is_optional;
  fc_range dims; /* of words: formulas */
  int32_t names; /* the first of its own */
} fc_argument;

typedef struct {
  const char *name;
  fc_range dtypes; /* of words */
} fc_variable;

typedef struct {
  fc_range solve;        /* of words: a name, the slot that gives it and a formula, for each */
  fc_range requirements; /* of words: a formula and a text, for each */
  fc_range writes;       /* of words: slots */
  fc_range archs;        /* of words: for each, a range of variants, and one of words with the pairs that may alias */
} fc_case;

typedef struct {
  fc_range guards, buffers; /* of words: formulas */
  fc_range steps;           /* of words: a first and a count of choices for each */
} fc_variant;

enum { FC_LAUNCH, FC_FILL, FC_COPY, FC_UPLOAD };

typedef struct {
  int32_t kind;
  fc_range guards;
  int32_t target;    /* a launch's function, or a fill's buffer */
  fc_range geometry; /* of words: formulas for the grid, block x and y, shared bytes and cluster, or for a fill's count */
  uint32_t word;     /* that a fill sets. Of a launch, whether it is a programmatic dependent one */
  fc_range parameters;
  int32_t bytes;
  bool has_maps;
} fc_choice;

enum { FC_POINTER, FC_SIGNED_SIZE, FC_UNSIGNED_SIZE, FC_WHOLE, FC_REAL, FC_LEADING, FC_TENSOR_MAP };

typedef struct {
  int32_t kind, offset, bytes; /* of a tensor map, the bytes of an element */
  int32_t source;              /* a formula, or a slot. Slots after the arguments' are the workspace's buffers */
  fc_range map;                /* of words: formulas for the start, the sizes, the strides and the box */
} fc_parameter;

typedef struct {
  const char *name;
  int32_t input_count, argument_count, variable_count, name_count;
  const fc_argument *arguments;
  const fc_variable *variables;
  const fc_case *cases; /* by each variable's dtype and then each flag or optional tensor, as the digits of a number */
  const fc_variant *variants;
  const fc_choice *choices;
  const fc_parameter *parameters;
  const int32_t *words;
  const char *const *texts;
  const fc_size_formula *size_formulas;
  const fc_number_formula *number_formulas;
} fc_kernel;

enum { FC_ABSENT, FC_INPUT, FC_ITEM, FC_HELD, FC_NUMBER };

typedef struct {
  int32_t kind, source; /* a slot of the model, a number among the weights, constants and results, or a formula */
  int32_t item;
} fc_operand;

typedef struct {
  int32_t kernel, operands, results; /* the first of each */
  bool is_settled;                   /* it depends on the weights alone, and so runs when they are bound */
  fc_range last_reads;               /* of words: the results that no later call needs */
} fc_model_call;

typedef struct {
  const char *name, *text;
  int32_t dtypes, rank; /* -1 for any shape */
  const int64_t *shape; /* -1 for any size */
  bool is_written;
} fc_weight;

typedef struct {
  int32_t dtype, rank;
  const int64_t *shape;
  const void *data;
} fc_constant;

typedef struct {
  const fc_kernel *interface;
  int32_t weight_count, constant_count, held_count, call_count;
  const fc_weight *weights; /* sorted by name */
  const fc_constant *constants;
  const fc_kernel *const *kernels;
  const int32_t *output_counts; /* of each kernel. Its other results are saved for a backward pass */
  const fc_model_call *calls;
  const fc_operand *operands;
  fc_range returned; /* of words: each output's number among what is held */
} fc_model;

typedef struct {
  int32_t image;
  const char *name;
} fc_function;

typedef struct {
  const char *archs; /* for messages */
  int32_t min_driver, chip_count, function_count, image_count;
  const int32_t *chips; /* a compute capability as 10 * major + minor, and its architecture, for each */
  const int32_t *function_archs;
  const fc_function *functions;
  const uint64_t *const *images;
} fc_bundle_tables;

extern const fc_bundle_tables fc_bundle;

/* Calls. */

typedef struct {
  const DLTensor *tensor;
  int64_t whole;
  double real;
} fc_value;

typedef struct {
  const char *name;
  uint8_t code, bits;
} fc_dtype;

extern const fc_dtype fc_dtypes[];
enum { FC_DTYPE_COUNT = 12 };

typedef struct {
  bool is_there;
  int32_t dtype, rank; /* FC_DTYPE_COUNT for one that no kernel takes */
  const int64_t *shape, *strides;
  uint64_t address;
  int64_t low, high; /* the bytes that its elements lie between, from its address */
} fc_tensor;

typedef struct {
  uint32_t grid, block_x, block_y, shared, cluster;
} fc_geometry;

/* What one call of a kernel knows. */
typedef struct {
  const fc_kernel *kernel;
  fc_tensor *tensors; /* by slot */
  fc_number *numbers;
  fc_names names;
  const fc_case *chosen;
  int64_t (*leading)[1 + 2 * FC_MAX_LEADING]; /* by slot, as a kernel takes it */
  bool has_negative_stride, has_bad_numbers;
  int64_t *buffers, workspace_bytes;
  struct fc_memo *memo; /* while its steps are planned */
} fc_frame;

typedef struct fc_step {
  struct fc_step *next;
  int32_t kind;
  const fc_frame *frame;
  const fc_choice *choice;
  void *function;
  fc_geometry geometry;
  unsigned char *parameters;
  uint64_t to, from, count; /* of the other kinds. A fill's `to` counts from the scratch */
} fc_step;

/* A tensor map before it is encoded. It waits in the map's place among the parameters. */
typedef struct {
  uint64_t start, sizes[FC_MAX_MAP_DIMS], strides[FC_MAX_MAP_DIMS];
  uint32_t box[FC_MAX_MAP_DIMS], rank;
} fc_map_layout;

typedef struct {
  struct fc_device *device;
  void *context, *stream;
  bool has_switched;
  int32_t arch, multiprocessors;
  uint64_t scratch; /* where each kernel's own workspace starts */
  fc_step *first, **last;
  /* Memory that lasts until `fc_close`. */
  unsigned char *unused;
  size_t unused_bytes;
  void *blocks;
  fc_wide own_memory[512];
} fc_plan;

/* fusecache_tensors.c */
int fc_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
int fc_prefixed(int status, const char *before, const char *name, const char *after);
const char *fc_message(void);
void *fc_take(fc_plan *plan, size_t count, size_t size); /* zeros, or NULL with a message */
int fc_describe(fc_plan *plan, const DLTensor *given, bool needs_memory, fc_tensor *tensor);
int fc_set_contiguous(fc_plan *plan, fc_tensor *tensor);
void fc_show(char *text, size_t size, const fc_tensor *tensor);
bool fc_overlaps_itself(const fc_tensor *tensor);
bool fc_share_memory(const fc_tensor *a, const fc_tensor *b);
bool fc_same_layout(const fc_tensor *a, const fc_tensor *b);

/* fusecache_driver.c */
void fc_open(fc_plan *plan);
int fc_enter(fc_plan *plan, int device, void *stream);
int fc_close(fc_plan *plan, int status, const char *name);
int fc_prepare(fc_plan *plan, int32_t function, const fc_geometry *geometry, void **handle);
int fc_cluster_fits(fc_plan *plan, int32_t function, const fc_geometry *geometry, bool *fits);
int fc_issue(fc_plan *plan);
int fc_allocate(fc_plan *plan, size_t bytes, uint64_t *address);
int fc_free(fc_plan *plan, uint64_t address);
int fc_preload(int device);

/* fusecache_binding.c. Without `device`, outputs are left out and no tensor needs memory. */
int fc_read_values(fc_plan *plan, const fc_kernel *kernel, const fc_value *values, int *device, fc_frame *frame);
int fc_bind(fc_plan *plan, fc_frame *frame); /* gives the outputs that are not there their shapes */
int fc_shapes(const fc_kernel *kernel, const fc_value *values, FC_SHAPE *const *shapes);

/* fusecache_plan.c and fusecache_model.c. With `needed` they only work out the workspace's size. */
typedef struct {
  void *address;
  size_t bytes;
  size_t *needed;
  void *stream;
} fc_room;

typedef struct fc_bound fc_bound;

int fc_plan_steps(fc_plan *plan, fc_frame *frame);
int fc_check_room(const fc_frame *frame, const fc_room *room, int64_t bytes);
int fc_call(const fc_kernel *kernel, const fc_value *values, fc_room room);
int fc_bind_model(const fc_model *model, const char *const *names, const DLTensor *weights, size_t count, void *stream,
                  fc_bound **bound);
int fc_call_model(const fc_model *model, const fc_bound *bound, const fc_value *values, fc_room room);
int fc_free_model(fc_bound *bound, void *stream);

/* fusecache_tvm_ffi.c */
int fc_tvm_ffi_call(const fc_kernel *kernel, const void *arguments, int count);

static inline fc_step *fc_add_step(fc_plan *plan, int32_t kind) {
  fc_step *const step = (fc_step *)fc_take(plan, 1, sizeof *step);
  if (step) step->kind = kind, *plan->last = step, plan->last = &step->next;
  return step;
}

static inline int64_t fc_size(fc_frame *frame, int32_t formula) {
  return frame->kernel->size_formulas[formula](&frame->names);
}

static inline int fc_too_large(void) { return fc_fail(FC_BAD_CALL, "the sizes are too large"); }
static inline int fc_check_numbers(const fc_frame *frame) {
  return frame->has_bad_numbers ? fc_fail(FC_BAD_CALL, "the kernel's arithmetic on numbers fails for these arguments") : (int)FC_OK;
}

static inline int64_t fc_aligned(int64_t bytes) { return (bytes + FC_WORKSPACE_ALIGNMENT - 1) & -FC_WORKSPACE_ALIGNMENT; }
static inline int fc_item_bytes(const fc_tensor *tensor) { return fc_dtypes[tensor->dtype].bits / 8; }

static inline bool fc_is_written(const fc_frame *frame, int32_t slot) {
  const fc_range writes = frame->chosen->writes;
  for (int32_t i = 0; i < writes.count; ++i)
    if (frame->kernel->words[writes.first + i] == slot) return true;
  return slot >= frame->kernel->input_count;
}

#pragma GCC visibility pop
