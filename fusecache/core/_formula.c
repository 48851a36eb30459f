/* `walk` of formula.py in C, since a call with new sizes evaluates thousands of parts. The operators stay Python's. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

typedef struct {
  PyObject *operators, *names;
} Tables;

static PyObject* walk(const Tables* tables, PyObject* formula);

static PyObject* walk_operand(const Tables* tables, PyObject* formula, Py_ssize_t place) {
  PyObject* const operand = PySequence_GetItem(formula, place);
  PyObject* const value = operand ? walk(tables, operand) : NULL;
  Py_XDECREF(operand);
  return value;
}

static PyObject* choose(const Tables* tables, PyObject* formula) {
  PyObject* const condition = walk_operand(tables, formula, 1);
  const int holds = condition ? PyObject_IsTrue(condition) : -1;
  Py_XDECREF(condition);
  return holds < 0 ? NULL : walk_operand(tables, formula, holds ? 2 : 3);
}

/* The commonest operators of sizes skip the table, whose functions for them are written in Python. */
static PyObject* apply_to_two(const Tables* tables, PyObject* name, const char* text, PyObject* left, PyObject* right) {
  if (!strcmp(text, "mul")) return PyNumber_Multiply(left, right);
  if (!strcmp(text, "add")) return PyNumber_Add(left, right);
  if (PyLong_CheckExact(right) && PyObject_IsTrue(right)) {
    if (!strcmp(text, "div")) return PyNumber_FloorDivide(left, right);
    if (!strcmp(text, "mod")) return PyNumber_Remainder(left, right);
  }
  PyObject* const function = PyObject_GetItem(tables->operators, name);
  PyObject* const result = function ? PyObject_CallFunctionObjArgs(function, left, right, NULL) : NULL;
  Py_XDECREF(function);
  return result;
}

static PyObject* fold(const Tables* tables, PyObject* name, const char* text, PyObject* formula, Py_ssize_t count) {
  PyObject* result = walk_operand(tables, formula, 1);
  for (Py_ssize_t place = 2; result && place <= count; ++place) {
    PyObject *const left = result, *const right = walk_operand(tables, formula, place);
    result = right ? apply_to_two(tables, name, text, left, right) : NULL;
    Py_DECREF(left);
    Py_XDECREF(right);
  }
  return result;
}

static PyObject* apply(const Tables* tables, PyObject* name, PyObject* formula) {
  const char* const text = PyUnicode_AsUTF8AndSize(name, NULL);
  const Py_ssize_t count = PySequence_Size(formula) - 1;
  if (!text) return NULL;
  if (count == 2 || (count > 2 && (!strcmp(text, "mul") || !strcmp(text, "add")))) return fold(tables, name, text, formula, count);
  if (!strcmp(text, "if")) return choose(tables, formula);
  PyObject* const function = PyObject_GetItem(tables->operators, name);
  PyObject* operands = function ? PyTuple_New(count) : NULL;
  for (Py_ssize_t i = 0; operands && i < count; ++i) {
    PyObject* const value = walk_operand(tables, formula, i + 1);
    if (!value || PyTuple_SetItem(operands, i, value)) Py_CLEAR(operands);
  }
  PyObject* const result = operands ? PyObject_CallObject(function, operands) : NULL;
  Py_XDECREF(operands);
  Py_XDECREF(function);
  return result;
}

static PyObject* walk(const Tables* tables, PyObject* formula) {
  if (!PyList_CheckExact(formula) && !PyTuple_CheckExact(formula)) {
    if (PyLong_Check(formula)) return Py_NewRef(formula);
    if (PyUnicode_Check(formula)) return PyObject_GetItem(tables->names, formula);
    if (PyFloat_Check(formula)) return Py_NewRef(formula);
    /* A shared part is called. */
    if (PyCallable_Check(formula)) return PyObject_CallFunctionObjArgs(formula, tables->names, NULL);
  }
  if (Py_EnterRecursiveCall(" in a formula")) return NULL;
  PyObject* const name = PySequence_GetItem(formula, 0);
  PyObject* const result = name ? apply(tables, name, formula) : NULL;
  Py_XDECREF(name);
  Py_LeaveRecursiveCall();
  return result;
}

static PyObject* walk_with(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "expected the operators, a formula and names");
  const Tables tables = {args[0], args[2]};
  return walk(&tables, args[1]);
}

static PyMethodDef methods[] = {
    {"walk", (PyCFunction)(void (*)(void))walk_with, METH_FASTCALL, "The value of a formula."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_formula", .m_methods = methods};

PyMODINIT_FUNC PyInit__formula(void) { return PyModuleDef_Init(&module); }
