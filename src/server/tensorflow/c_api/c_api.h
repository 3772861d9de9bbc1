/* The subset of TensorFlow's C API that Shoal calls. It is declared here and resolved with dlsym(),
 * so that the build does not depend on TensorFlow. Enums are declared as int. */
#ifndef SHOAL_SERVER_TENSORFLOW_C_API_C_API_H
#define SHOAL_SERVER_TENSORFLOW_C_API_C_API_H

#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

/* The library's file name in the Python package, and in the C distribution. */
#define SHOAL_TF_LIBRARY_NAMES "libtensorflow_cc.so.2", "libtensorflow.so.2"

typedef struct TF_Graph TF_Graph;
typedef struct TF_Server TF_Server;
typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TFE_Context TFE_Context;
typedef struct TFE_ContextOptions TFE_ContextOptions;
typedef struct TFE_Op TFE_Op;
typedef struct TFE_TensorHandle TFE_TensorHandle;

typedef struct TF_Buffer {
    const void *data;
    size_t length;
    void (*deallocator)(void *data, size_t length);
} TF_Buffer;

typedef struct TF_TString {
    size_t opaque[3];
} TF_TString;

typedef void TF_Deallocator(void *data, size_t length, void *context);

/* clang-format off */
#define SHOAL_TF_FUNCTIONS(X) \
    X(TF_Status *, TF_NewStatus, void) \
    X(void, TF_DeleteStatus, TF_Status *) \
    X(int, TF_GetCode, const TF_Status *) \
    X(const char *, TF_Message, const TF_Status *) \
    X(TF_Buffer *, TF_NewBuffer, void) \
    X(void, TF_DeleteBuffer, TF_Buffer *) \
    X(TF_Graph *, TF_NewGraph, void) \
    X(void, TF_DeleteGraph, TF_Graph *) \
    X(void, TF_GraphGetOpDef, TF_Graph *, const char *, TF_Buffer *, TF_Status *) \
    X(TF_Server *, TF_NewServer, const void *, size_t, TF_Status *) \
    X(void, TF_ServerStart, TF_Server *, TF_Status *) \
    X(TF_Tensor *, TF_NewTensor, int, const int64_t *, int, void *, size_t, TF_Deallocator *, \
      void *) \
    X(void, TF_DeleteTensor, TF_Tensor *) \
    X(int, TF_NumDims, const TF_Tensor *) \
    X(int64_t, TF_Dim, const TF_Tensor *, int) \
    X(void *, TF_TensorData, const TF_Tensor *) \
    X(void, TF_StringInit, TF_TString *) \
    X(void, TF_StringCopy, TF_TString *, const char *, size_t) \
    X(const char *, TF_StringGetDataPointer, const TF_TString *) \
    X(size_t, TF_StringGetSize, const TF_TString *) \
    X(void, TF_StringDealloc, TF_TString *) \
    X(TFE_ContextOptions *, TFE_NewContextOptions, void) \
    X(void, TFE_ContextOptionsSetConfig, TFE_ContextOptions *, const void *, size_t, TF_Status *) \
    X(void, TFE_DeleteContextOptions, TFE_ContextOptions *) \
    X(TFE_Context *, TFE_NewContext, const TFE_ContextOptions *, TF_Status *) \
    X(void, TFE_DeleteContext, TFE_Context *) \
    X(TFE_TensorHandle *, TFE_NewTensorHandle, const TF_Tensor *, TF_Status *) \
    X(TFE_TensorHandle *, TFE_TensorHandleCopySharingTensor, TFE_TensorHandle *, TF_Status *) \
    X(int, TFE_TensorHandleDataType, TFE_TensorHandle *) \
    X(int, TFE_TensorHandleNumDims, TFE_TensorHandle *, TF_Status *) \
    X(TF_Tensor *, TFE_TensorHandleResolve, TFE_TensorHandle *, TF_Status *) \
    X(void, TFE_DeleteTensorHandle, TFE_TensorHandle *) \
    X(TFE_Op *, TFE_NewOp, TFE_Context *, const char *, TF_Status *) \
    X(void, TFE_OpSetAttrValueProto, const TFE_Op *, const char *, const void *, size_t, \
      TF_Status *) \
    X(void, TFE_OpSetAttrString, TFE_Op *, const char *, const void *, size_t) \
    X(void, TFE_OpAddInput, TFE_Op *, TFE_TensorHandle *, TF_Status *) \
    X(void, TFE_Execute, TFE_Op *, TFE_TensorHandle **, int *, TF_Status *) \
    X(void, TFE_DeleteOp, TFE_Op *)
/* clang-format on */

typedef struct shoal_tf_api {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): this is a declaration. */
#define SHOAL_TF_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    SHOAL_TF_FUNCTIONS(SHOAL_TF_MEMBER)
#undef SHOAL_TF_MEMBER
} shoal_tf_api;

/* Returns the name of the libtensorflow that this process has already loaded, or nullptr. Loading a
 * second copy would abort the process. */
const char *shoal_tf_find_loaded_library(void);

/* Loads `library` and fills `out`. The library is never unloaded, since it starts threads. */
[[nodiscard]] shoal_code shoal_tf_load(const char *library, shoal_tf_api *out, shoal_error *error);

/* Returns the code of `status`, and copies its message to `error` unless the code is SHOAL_OK. */
[[nodiscard]] shoal_code shoal_tf_check_status(const shoal_tf_api *tf, const TF_Status *status,
                                               shoal_error *error);

#endif
