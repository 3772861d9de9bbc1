/* The module shoal._native. Its state is static, so it does not support subinterpreters. */
#include "module.h"

#include "group.h"

static bool import_classes(void)
{
    PyObject *results = PyImport_ImportModule("shoal._results");
    if (results == nullptr) {
        return false;
    }
    shoal_py_error_class = PyObject_GetAttrString(results, "Error");
    shoal_py_outcome_class =
        shoal_py_error_class != nullptr ? PyObject_GetAttrString(results, "Outcome") : nullptr;
    Py_DECREF(results);
    return shoal_py_outcome_class != nullptr;
}

static bool init_module(PyObject *module)
{
    return import_classes() && shoal_py_memory_init_module() && shoal_py_call_init_module() &&
           shoal_py_handle_init_module(module) && shoal_py_group_init_module(module) &&
           shoal_py_request_init_module(module) && shoal_py_driver_init_module(module) &&
           shoal_py_server_init_module(module) && shoal_py_client_init_module(module) &&
           shoal_py_system_exit_init_module(module) &&
           PyModule_AddStringConstant(module, "__version__", shoal_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef server_definition = {PyModuleDef_HEAD_INIT, .m_name = "shoal._native",
                                            .m_size = -1};
    PyObject *module = PyModule_Create(&server_definition);
    if (module != nullptr && !init_module(module)) {
        Py_CLEAR(module);
    }
    return module;
}
