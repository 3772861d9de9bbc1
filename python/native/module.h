/* Initializers of the files that have no header of their own. */
#ifndef SHOAL_PY_MODULE_H
#define SHOAL_PY_MODULE_H

#include "common.h"

bool shoal_py_driver_init_module(PyObject *module);
bool shoal_py_server_init_module(PyObject *module);
bool shoal_py_client_init_module(PyObject *module);
bool shoal_py_system_exit_init_module(PyObject *module);

PyMODINIT_FUNC PyInit__native(void);

#endif
