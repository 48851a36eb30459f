/* `walk` of formula.py in C, since a call with new sizes evaluates thousands of parts. The operators stay Python's. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

typedef struct {
  PyObject *operators, *of_two_operands, *names;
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

static int is_named(PyObject* name, const char* text) { return PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, text); }

static PyObject* apply_to_two(const Tables* tables, PyObject* name, PyObject* formula) {
  PyObject* const left = walk_operand(tables, formula, 1);
  PyObject* const right = left ? walk_operand(tables, formula, 2) : NULL;
  PyObject* result = NULL;
  if (right) {
    /* The table has these as functions in Python, for a divisor of 0. */
    const int divides = PyLong_CheckExact(right) && PyObject_IsTrue(right);
    PyObject* function = NULL;
    if (divides && is_named(name, "div")) result = PyNumber_FloorDivide(left, right);
    else if (divides && is_named(name, "mod")) result = PyNumber_Remainder(left, right);
    else if ((function = PyObject_GetItem(tables->of_two_operands, name))) result = PyObject_CallFunctionObjArgs(function, left, right, NULL);
    Py_XDECREF(function);
  }
  Py_XDECREF(left);
  Py_XDECREF(right);
  return result;
}

static PyObject* apply(const Tables* tables, PyObject* name, PyObject* formula) {
  const Py_ssize_t count = PySequence_Size(formula) - 1;
  if (count == 2) return apply_to_two(tables, name, formula);
  if (is_named(name, "if")) return choose(tables, formula);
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
  if (count != 4) return PyErr_Format(PyExc_TypeError, "expected two tables of operators, a formula and names");
  const Tables tables = {args[0], args[1], args[3]};
  return walk(&tables, args[2]);
}

static PyMethodDef methods[] = {
    {"walk_with", (PyCFunction)(void (*)(void))walk_with, METH_FASTCALL, "The value of a formula."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_formula", .m_methods = methods};

PyMODINIT_FUNC PyInit__formula(void) { return PyModuleDef_Init(&module); }
