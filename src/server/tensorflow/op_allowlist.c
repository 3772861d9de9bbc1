/* TensorFlow marks ReadFile and PyFuncStateless as stateless, so that flag does not imply safety,
 * and a denylist of such ops would become outdated. However, a file, an address or code can reach
 * an op only through an unconstrained string or a function. An unlisted op is therefore allowed
 * only if it is stateless and takes neither. */
#include "server/tensorflow/op_allowlist.h"

#include <fnmatch.h>
#include <string.h>

#include <shoal/types.h>

#include "base/error.h"

/* clang-format off */

/* Stateful ops whose state is in memory and that never block, so they cannot delay a stop. */
static const char *const allowed_stateful_ops[] = {
    "AnonymousHashTable", "AnonymousMutable*HashTable*", "HashTableV2", "Mutable*HashTable*V2",
    "InitializeTableV2", "LookupTable*V2",

    "Assign*VariableOp", "DestroyResourceOp", "ReadVariableOp", "ResourceApply*",
    "ResourceCountUpTo", "ResourceGather*", "ResourceScatter*", "ResourceSparseApply*",
    "ResourceStridedSliceAssign", "VarHandleOp", "VarIsInitializedOp", "VariableShape",

    "AllCandidateSampler", "LearnedUnigramCandidateSampler", "*UniformCandidateSampler",
    "Multinomial", "NonDeterministicInts", "*TruncatedNormal", "RandomGamma", "RandomPoisson*",
    "RandomShuffle", "RandomStandardNormal", "RandomUniform*", "Rng*Skip",
    "SampleDistortedBoundingBox*", "StatefulRandomBinomial", "StatefulStandardNormal*",
    "StatefulUniform*", "StatelessRandomGetAlg",

    "Assert", "CheckNumerics*", "DeepCopy", "Empty", "GuaranteeConst", "Print", "Timestamp",
    nullptr,
};

/* Ops whose string arguments are data or mode names. */
static const char *const allowed_string_ops[] = {
    "AsString", "Fingerprint", "ReduceJoin", "RegexFullMatch", "RegexReplace", "SdcaFprint",
    "ShardedFilespec", "StaticRegex*", "StringFormat", "StringJoin", "StringLength", "StringLower",
    "StringNGrams", "StringSplit*", "StringStrip", "StringToHashBucket*", "StringToNumber",
    "StringUpper", "Substr", "Unicode*", "UnsortedSegmentJoin",

    "DecodeAndCropJpeg", "DecodeBase64", "DecodeBmp", "DecodeCSV", "DecodeCompressed", "DecodeGif",
    "DecodeImage", "DecodeJSONExample", "DecodeJpeg", "DecodeJxl", "DecodePaddedRaw", "DecodePng",
    "DecodeRaw", "DecodeWav", "DecodeWebP", "DeserializeManySparse", "EncodeBase64", "EncodeJpeg",
    "ExtractJpegShape", "Parse*Example*", "ParseTensor",

    "AudioSummary*", "HistogramSummary", "ImageSummary", "MergeSummary", "ScalarSummary",
    "TensorSummary*",

    "CompositeTensorVariant*Components", "DataFormatDimMap", "DataFormatVecPermute", "Einsum",
    "ExtractGlimpse*", "GatherNd", "ImageProjectiveTransform*", "PreventGradient", "RaggedCross",
    "RaggedTensorToTensor", "ScaleAndTranslate*", "ScatterNd*", "*SetOperation", "SparseCrossV2",
    "TensorScatter*", "UniformQuantizedConvolution*",
    nullptr,
};

/* Ops that TensorFlow's graph optimizer and oneDNN pass substitute for ordinary arithmetic. */
static const char *const optimizer_generated_ops[] = {
    "_Fused*", "_Mkl*", "_TensorToHashBucketFast", "_UnaryOpsComposition", nullptr,
};

/* The remaining internal ops, and ops whose subsystems read files or compile code. */
static const char *const denied_ops[] = {"_*", "*Dataset*", "*TPU*", "Xla*", nullptr};

/* clang-format on */

static bool matches_any(const char *name, const char *const *patterns)
{
    while (*patterns != nullptr && fnmatch(*patterns, name, 0) != 0) {
        patterns++;
    }
    return *patterns != nullptr;
}

static bool takes_string(const Shoal__Tf__OpDef *op)
{
    for (size_t i = 0; i < op->n_attr; i++) {
        if (strstr(op->attr[i]->type, "string") != nullptr &&
            op->attr[i]->allowed_values == nullptr) {
            return true;
        }
    }
    for (size_t i = 0; i < op->n_input_arg; i++) {
        if (op->input_arg[i]->type == SHOAL_STRING) {
            return true;
        }
    }
    return false;
}

static bool takes_function(const Shoal__Tf__OpDef *op)
{
    for (size_t i = 0; i < op->n_attr; i++) {
        if (strstr(op->attr[i]->type, "func") != nullptr) {
            return true;
        }
    }
    return false;
}

static bool has_reference(Shoal__Tf__OpDef__ArgDef *const *arguments, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (arguments[i]->is_ref) {
            return true;
        }
    }
    return false;
}

static bool is_op_allowed(const Shoal__Tf__OpDef *op)
{
    if (takes_function(op)) {
        return false;
    }
    if (matches_any(op->name, optimizer_generated_ops)) {
        return !op->is_stateful;
    }
    if (matches_any(op->name, denied_ops)) {
        return false;
    }
    if (op->is_stateful) {
        return matches_any(op->name, allowed_stateful_ops);
    }
    return !takes_string(op) || matches_any(op->name, allowed_string_ops);
}

shoal_code shoal_op_allowlist_check(const Shoal__Tf__OpDef *op, size_t *path_input,
                                    shoal_error *error)
{
    if (has_reference(op->input_arg, op->n_input_arg) ||
        has_reference(op->output_arg, op->n_output_arg)) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "operates on TF1 references and has no native kernel; use resource "
                          "variables, or start the server with --engine tensorflow");
    }
    bool reads_vocabulary = strcmp(op->name, "InitializeTableFromTextFileV2") == 0;
    if (!reads_vocabulary && !is_op_allowed(op)) {
        return shoal_fail(
            error, SHOAL_PERMISSION_DENIED,
            "the native engine does not run this op, which might access files outside "
            "--allow-dir, run code or block indefinitely; place it on another task, or "
            "start the server with --engine tensorflow");
    }
    *path_input = reads_vocabulary ? 1 : SHOAL_NO_PATH_INPUT;
    return SHOAL_OK;
}
