/* The launch path of a repeat call, in C. native.py is the other half, and makes every replay that is read here.
 *
 * A call is bound to slots and summed up as a key. If Python has left a replay under that key, the replay is run.
 * Anything else, a wrong call too, goes to Python before it has had any effect.
 */
#include "_call.h"

#define PROTOCOL 8

enum Replay { PROGRAM, IS_ALIKE, REQUIRES_GRAD, ALLOCATIONS, CHECK_PAIR, PACK, LAST_PACKED };
enum Step { FILL, LAUNCH };

/* A replay's PROGRAM is a run of 64-bit words. These are its larger parts. */
typedef struct {
  int64_t function, grid, block_x, block_y, shared, cluster, is_dependent, parameter_bytes, pointers, maps, offsets;
} LaunchHeader;
typedef struct {
  int64_t position, slot, offset; /* the parameters get, at byte `position`, the slot's address plus `offset` */
} PointerPatch;
typedef struct {
  int64_t position, slot, offset, data_type, rank, sizes[MAX_MAP_DIMS], strides[MAX_MAP_DIMS], box[MAX_MAP_DIMS];
} TensorMapPatch;

static PyObject* tuple_of(PyObject* const* items, Py_ssize_t count) {
  PyObject* const tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; ++i) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

/* What DLPack does not show: that no tensor needs a gradient or is lazily negated, and that no tracer watches. */
static Outcome check_flags(const Replayer* self, PyObject* replay, const Call* call) {
  PyObject *const is_alike = PyTuple_GetItem(replay, IS_ALIKE), *const is_grad_enabled = self->items[IS_GRAD_ENABLED];
  /* Matching the first call's tensors is tried first, because `is_neg` releases the GIL, which slows threads. */
  if (is_alike != Py_None) {
    PyObject* const tensors = tuple_of(call->tensors, call->tensor_count);
    if (!tensors) return FAILED;
    const int alike = truth(PyObject_Call(is_alike, tensors, NULL));
    Py_DECREF(tensors);
    if (alike < 0) return declined();
    if (alike && PyTuple_GetItem(replay, REQUIRES_GRAD) == Py_False) return DONE;
    if (alike) return truth(PyObject_CallNoArgs(is_grad_enabled)) ? declined() : DONE;
  }
  if (truth(PyObject_CallNoArgs(self->items[IS_BEFORE_DISPATCH]))) return declined();
  const int records_gradients = truth(PyObject_CallNoArgs(is_grad_enabled));
  if (records_gradients < 0) return declined();
  for (Py_ssize_t i = 0; i < call->tensor_count; ++i) {
    PyObject* const tensor = call->tensors[i];
    if (records_gradients && truth(PyObject_GetAttr(tensor, self->items[REQUIRES_GRAD_NAME]))) return declined();
    if (truth(PyObject_CallFunctionObjArgs(self->items[IS_NEG], tensor, NULL))) return declined();
  }
  return DONE;
}

/* The parameters of all launches, for this call's numbers. Python packs them, and the last ones are kept. */
static PyObject* packed_parameters(const Replayer* self, PyObject* replay, const Call* call) {
  PyObject* const kept = PyTuple_GetItem(replay, LAST_PACKED);
  PyObject* const last = PyList_GetItem(kept, 0);
  const size_t size = call->number_words * sizeof(int64_t);
  if (last != Py_None && !memcmp(PyBytes_AsString(PyTuple_GetItem(last, 0)), call->numbers, size)) {
    return Py_NewRef(PyTuple_GetItem(last, 1));
  }
  PyObject* const numbers = PyTuple_New((Py_ssize_t)call->number_words / 2);
  if (!numbers) return NULL;
  for (Py_ssize_t slot = 0, count = 0; slot < self->inputs; ++slot) {
    if (self->kinds[slot] == 'n') PyTuple_SetItem(numbers, count++, Py_NewRef(call->values[slot]));
  }
  PyObject* packed = PyObject_CallFunctionObjArgs(PyTuple_GetItem(replay, PACK), numbers, NULL);
  PyObject* const bits = packed ? PyBytes_FromStringAndSize((const char*)call->numbers, (Py_ssize_t)size) : NULL;
  PyObject* const both = bits ? PyTuple_Pack(2, bits, packed) : NULL;
  if (!both || PyList_SetItem(kept, 0, both)) Py_CLEAR(packed);
  Py_XDECREF(bits);
  Py_DECREF(numbers);
  return packed;
}

/* A function that takes a cursor reads its part of the program, and moves the cursor past it. */

static Outcome check_overlap(PyObject* replay, const int64_t** cursor, const Call* call) {
  const int64_t count = *(*cursor)++;
  for (int64_t pair = 0; pair < count; ++pair, *cursor += 4) {
    const int64_t* const words = *cursor; /* two slots, and the distances between which their spans meet */
    const int64_t distance = (int64_t)(call->addresses[words[1]] - call->addresses[words[0]]);
    if (words[2] < distance && distance < words[3]) {
      PyObject* const check = PyTuple_GetItem(replay, CHECK_PAIR);
      if (truth(PyObject_CallFunction(check, "LL", (long long)pair, (long long)distance)) < 0) return declined();
    }
  }
  return DONE;
}

static Outcome allocate(const Replayer* self, PyObject* replay, const int64_t** cursor, int64_t device, Call* call) {
  const int64_t count = *(*cursor)++;
  /* This allocator takes the current device. */
  if (count && integer(PyObject_CallNoArgs(self->items[CURRENT_DEVICE])) != device) return declined();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = *(*cursor)++;
    PyObject* const layout = PyTuple_GetItem(PyTuple_GetItem(replay, ALLOCATIONS), i);
    PyObject* const made = PyObject_Call(self->items[EMPTY], layout, NULL);
    if (!made) return FAILED;
    Py_XDECREF(call->values[slot]);
    call->values[slot] = made;
    DLTensor tensor;
    if (self->exchange->view(made, &tensor)) return FAILED;
    call->addresses[slot] = (uint64_t)(uintptr_t)tensor.data + tensor.byte_offset;
  }
  return DONE;
}

static int encode_map(const Driver* driver, const TensorMapPatch* patch, const Call* call, char* parameters) {
  static const uint32_t element_strides[MAX_MAP_DIMS] = {1, 1, 1, 1, 1};
  uint32_t box[MAX_MAP_DIMS];
  for (int dim = 0; dim < MAX_MAP_DIMS; ++dim) box[dim] = (uint32_t)patch->box[dim];
  const uint64_t address = call->addresses[patch->slot] + (uint64_t)patch->offset;
  CUtensorMap map;
  const int status = driver->encode_map(&map, (int)patch->data_type, (uint32_t)patch->rank, address, patch->sizes,
                                        patch->strides, box, element_strides, 0, SWIZZLE_128B, L2_PROMOTION_256B, 0);
  memcpy(parameters + patch->position, &map, sizeof map);
  return status;
}

static int launch(const Driver* driver, const int64_t** cursor, const char** packed, const Call* call,
                  const char** function) {
  const LaunchHeader* const header = (const LaunchHeader*)*cursor;
  const PointerPatch* const pointers = (const PointerPatch*)(header + 1);
  const TensorMapPatch* const maps = (const TensorMapPatch*)(pointers + header->pointers);
  const int64_t* const offsets = (const int64_t*)(maps + header->maps);
  *cursor = offsets + header->offsets;

  uint64_t parameters[MAX_PARAMETER_BYTES / 8 + 1];
  size_t size = (size_t)header->parameter_bytes;
  memcpy(parameters, *packed, size);
  *packed += size;
  for (const PointerPatch* pointer = pointers; pointer < pointers + header->pointers; ++pointer) {
    parameters[pointer->position / 8] = call->addresses[pointer->slot] + (uint64_t)pointer->offset;
  }
  *function = "cuTensorMapEncodeTiled";
  for (const TensorMapPatch* map = maps; map < maps + header->maps; ++map) {
    const int status = encode_map(driver, map, call, (char*)parameters);
    if (status) return status;
  }

  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = {
      {header->grid, 1, 1}, {header->block_x, header->block_y, 1}, header->shared, call->stream, attributes, 0};
  if (header->cluster > 1) {
    attributes[config.attribute_count++] = (CUlaunchAttribute){ATTRIBUTE_CLUSTER_DIMENSION, 0, {header->cluster, 1, 1}};
  }
  if (header->is_dependent) {
    attributes[config.attribute_count++] = (CUlaunchAttribute){ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}};
  }
  /* With offsets the parameters go one by one, and without as one block. */
  void* each[MAX_PARAMETER_BYTES / 8];
  for (int64_t i = 0; i < header->offsets; ++i) each[i] = (char*)parameters + offsets[i];
  void* extra[] = {LAUNCH_BUFFER_POINTER, parameters, LAUNCH_BUFFER_SIZE, &size, NULL};
  *function = "cuLaunchKernelEx";
  void* const handle = (void*)(uintptr_t)header->function;
  return header->offsets ? driver->launch(&config, handle, each, NULL) : driver->launch(&config, handle, NULL, extra);
}

/* Runs without the GIL, since the driver blocks while its queue is full. Names the function that failed. */
static int run_steps(const Driver* driver, const int64_t* cursor, const char* packed, const Call* call,
                     uint64_t workspace, void* context, const char** function) {
  void* current = NULL;
  const int switches = driver->get_context(&current) || current != context;
  *function = "cuCtxPushCurrent";
  int status = switches ? driver->push_context(context) : 0;
  if (status) return status;
  for (int64_t left = *cursor++; left && !status; --left) {
    if (*cursor++ == LAUNCH) {
      status = launch(driver, &cursor, &packed, call, function);
    } else {
      *function = "cuMemsetD32Async";
      status = driver->fill(workspace + (uint64_t)cursor[0], (uint32_t)cursor[1], (size_t)cursor[2], call->stream);
      cursor += 3;
    }
  }
  if (switches) driver->pop_context(&current);
  return status;
}

/* Makes all the calls of a model. Gives None, or the function that failed and its status.
 *
 * The table has for each call its number of slots, and for each of those a value's number and an offset.
 *
 * The program starts with the context and the numbers of calls, values and distinct kernel plans. Then come each call's
 * plan, each value's slot of the model, each value's offset, and where each plan's steps and parameters lie in the rest.
 */
static PyObject* run_program(PyObject* Py_UNUSED(module), PyObject* args) {
  PyObject *entry_points, *table, *program, *bases;
  unsigned long long stream;
  if (!PyArg_ParseTuple(args, "SSSSK", &entry_points, &table, &program, &bases, &stream)) return NULL;
  Driver driver;
  memcpy(&driver, PyBytes_AsString(entry_points), sizeof driver);
  const uint64_t* const addresses = (const uint64_t*)PyBytes_AsString(bases);
  const int64_t *const head = (const int64_t*)PyBytes_AsString(program), *cursor = (const int64_t*)PyBytes_AsString(table);
  void* const context = (void*)(uintptr_t)head[0];
  const int64_t calls = head[1], values = head[2], plans = head[3];
  const int64_t *const order = head + 4, *const value_slots = order + calls, *const value_offsets = value_slots + values;
  const int64_t* const starts = value_offsets + values;
  const char *const rest = (const char*)(starts + 2 * plans), *function = NULL;
  Call call;
  call.stream = (void*)(uintptr_t)stream;
  int status = 0;
  Py_BEGIN_ALLOW_THREADS
  for (int64_t i = 0; i < calls && !status; ++i) {
    const int64_t slots = *cursor++, *const start = starts + 2 * order[i];
    for (int64_t slot = 0; slot < slots; ++slot, cursor += 2) {
      const int64_t base = value_slots[cursor[0]];
      call.addresses[slot] = (base < 0 ? 0 : addresses[base]) + (uint64_t)value_offsets[cursor[0]] + (uint64_t)cursor[1];
    }
    const int64_t* const steps = (const int64_t*)(rest + start[0]);
    status = run_steps(&driver, steps, rest + start[1], &call, call.addresses[slots - 1], context, &function);
  }
  Py_END_ALLOW_THREADS
  return status ? Py_BuildValue("si", function, status) : Py_NewRef(Py_None);
}

static Outcome mark_written(const Replayer* self, const int64_t* written, const Call* call) {
  if (!written[0]) return DONE;
  PyObject* const tensors = PyTuple_New(written[0]);
  if (!tensors) return FAILED;
  for (int64_t i = 0; i < written[0]; ++i) PyTuple_SetItem(tensors, i, Py_NewRef(call->values[written[1 + i]]));
  const int failed = truth(PyObject_CallFunctionObjArgs(self->items[INCREMENT_VERSION], tensors, NULL)) < 0;
  Py_DECREF(tensors);
  return failed ? FAILED : DONE;
}

static Outcome run(Replayer* self, PyObject* replay, Call* call) {
  const int64_t* cursor = (const int64_t*)PyBytes_AsString(PyTuple_GetItem(replay, PROGRAM));
  void* const context = (void*)(uintptr_t)*cursor++;
  const int64_t device = *cursor++;
  uint64_t* const calls = (uint64_t*)(uintptr_t)*cursor++; /* of the plan's tally, which the replay keeps alive */
  Outcome outcome = check_flags(self, replay, call);
  if (outcome == DONE) outcome = check_overlap(replay, &cursor, call);
  if (outcome == DONE) outcome = allocate(self, replay, &cursor, device, call);
  if (outcome != DONE) return outcome;
  PyObject* const packed = packed_parameters(self, replay, call);
  if (!packed) return declined();
  const char *const bytes = PyBytes_AsString(packed), *function;
  const int64_t *const written = cursor, *const steps = written + 1 + written[0];
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = run_steps(&self->driver, steps, bytes, call, call->addresses[self->slots], context, &function);
  Py_END_ALLOW_THREADS
  Py_DECREF(packed);
  if (!status) return ++*calls, mark_written(self, written, call);
  Py_XDECREF(PyObject_CallMethod((PyObject*)self, "_failed", "si", function, status));
  return FAILED;
}

static PyObject* returned(const Replayer* self, const Call* call) {
  if (self->outputs <= 1) return Py_NewRef(self->outputs ? call->values[self->inputs] : Py_None);
  return tuple_of(call->values + self->inputs, self->outputs);
}

static PyObject* replayer_call(PyObject* object, PyObject* args, PyObject* kwargs) {
  Replayer* const self = (Replayer*)object;
  if (!self->setup) return PyObject_CallMethod(object, "_unarmed", "OO", args, kwargs ? kwargs : Py_None);
  Call call;
  call.key_words = call.number_words = 0;
  call.tensor_count = 0;
  memset(call.values, 0, (size_t)(self->slots + 1) * sizeof call.values[0]);
  memset(call.addresses, 0, (size_t)(self->slots + 1) * sizeof call.addresses[0]);
  PyObject* key = NULL;
  Outcome outcome = bind(self, args, kwargs, &call);
  if (outcome == DONE) outcome = make_key(self, &call);
  if (outcome == DONE) {
    key = PyBytes_FromStringAndSize((const char*)call.key, (Py_ssize_t)(call.key_words * sizeof call.key[0]));
    PyObject* const replay = key ? Py_XNewRef(PyDict_GetItem(self->items[REPLAYS], key)) : NULL;
    outcome = replay ? run(self, replay, &call) : key ? DECLINED : FAILED;
    Py_XDECREF(replay);
  }
  PyObject* result = outcome == DONE ? returned(self, &call) : NULL;
  for (Py_ssize_t slot = 0; slot <= self->slots; ++slot) Py_XDECREF(call.values[slot]);
  if (outcome == DECLINED) {
    result = PyObject_CallMethod(object, "_missed", "OOO", args, kwargs ? kwargs : Py_None, key ? key : Py_None);
  }
  Py_XDECREF(key);
  return result;
}

static PyObject* replayer_arm(PyObject* object, PyObject* setup) {
  Replayer* const self = (Replayer*)object;
  if (self->setup) return Py_NewRef(Py_True);
  if (!PyTuple_CheckExact(setup) || PyTuple_Size(setup) != SETUP_SIZE) return PyErr_Format(PyExc_TypeError, "no setup");
  for (int i = 0; i < SETUP_SIZE; ++i) self->items[i] = PyTuple_GetItem(setup, i);
  if (!PyCapsule_IsValid(self->items[EXCHANGE], "dlpack_exchange_api")) return Py_NewRef(Py_False);
  self->exchange = PyCapsule_GetPointer(self->items[EXCHANGE], "dlpack_exchange_api");
  self->slots = PyBytes_Size(self->items[KINDS]);
  if (self->exchange->major != 1 || !self->exchange->view || self->slots >= MAX_SLOTS) return Py_NewRef(Py_False);
  const int64_t* const counts = (const int64_t*)PyBytes_AsString(self->items[COUNTS]);
  self->kinds = PyBytes_AsString(self->items[KINDS]);
  self->inputs = counts[0];
  self->outputs = counts[1];
  memcpy(&self->driver, counts + 2, sizeof self->driver);
  self->setup = Py_NewRef(setup);
  return Py_NewRef(Py_True);
}

static int replayer_traverse(PyObject* object, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(object));
  Py_VISIT(((Replayer*)object)->setup);
  return 0;
}

static void replayer_dealloc(PyObject* object) {
  PyTypeObject* const type = Py_TYPE(object);
  PyObject_GC_UnTrack(object);
  Py_XDECREF(((Replayer*)object)->setup);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
  Py_DECREF(type);
}

static PyMethodDef replayer_methods[] = {
    {"_arm", replayer_arm, METH_O, "Starts replaying. False if this PyTorch cannot be read from C."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot replayer_slots[] = {
    {Py_tp_new, PyType_GenericNew},      {Py_tp_call, replayer_call},       {Py_tp_methods, replayer_methods},
    {Py_tp_traverse, replayer_traverse}, {Py_tp_dealloc, replayer_dealloc}, {0, NULL},
};

static PyType_Spec replayer_spec = {
    .name = "fusecache.Replayer",
    .basicsize = sizeof(Replayer),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = replayer_slots,
};

/* The module has no global state, so that several copies of the runtime can live in one process. */
static int module_exec(PyObject* module) {
  PyObject* const type = PyType_FromSpec(&replayer_spec);
  const int failed = !type || PyModule_AddObjectRef(module, "Replayer", type) ||
                     PyModule_AddIntConstant(module, "PROTOCOL", PROTOCOL);
  Py_XDECREF(type);
  return failed ? -1 : 0;
}

static PyModuleDef_Slot module_slots[] = {{Py_mod_exec, module_exec}, {0, NULL}};
static PyMethodDef module_methods[] = {
    {"run_program", run_program, METH_VARARGS, "Makes all the calls of a model."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "_launch", .m_methods = module_methods, .m_slots = module_slots};

PyMODINIT_FUNC PyInit__launch(void) { return PyModuleDef_Init(&module); }
