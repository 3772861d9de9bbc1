#include "alloc_fault.h"

#include <errno.h>
#include <execinfo.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <jansson.h>
#include <nghttp2/nghttp2.h>
#include <uv.h>

#include "base/clock.h"
#include "base/macros.h"

static atomic_size_t request_count;
static atomic_size_t request_budget = SIZE_MAX;
static uint64_t duration_ms;
static _Atomic uint64_t end_ms;
static fault_backtrace *backtrace_out;

static bool should_fail(void)
{
    size_t budget = request_budget;
    size_t index = request_count++;
    if (index == budget) {
        end_ms = duration_ms > 0 ? shoal_now_ms() + duration_ms : 0;
        backtrace_out->frame_count =
            backtrace(backtrace_out->frames, SHOAL_COUNT_OF(backtrace_out->frames));
    } else if (index < budget || shoal_now_ms() >= end_ms) {
        return false;
    }
    errno = ENOMEM;
    return true;
}

void alloc_fault_enable(size_t budget, uint64_t fault_duration_ms, fault_backtrace *first_fault)
{
    backtrace_out = first_fault;
    duration_ms = fault_duration_ms;
    end_ms = 0;
    request_count = 0;
    request_budget = budget;
}

bool alloc_fault_disable(void)
{
    return request_count > atomic_exchange(&request_budget, SIZE_MAX);
}

/* With --wrap, the linker resolves NAME to __wrap_NAME, and __real_NAME to the original. */
/* NOLINTBEGIN(*-reserved-identifier, cert-dcl*, bugprone-macro-parentheses) */
#define WRAP(type, name, failure, parameters, arguments)          \
    type __real_##name parameters;                                \
    type __wrap_##name parameters;                                \
    type __wrap_##name parameters                                 \
    {                                                             \
        return should_fail() ? failure : __real_##name arguments; \
    }

WRAP(void *, malloc, nullptr, (size_t size), (size))
WRAP(void *, calloc, nullptr, (size_t count, size_t size), (count, size))
WRAP(void *, realloc, nullptr, (void *old, size_t size), (old, size))
WRAP(void *, reallocarray, nullptr, (void *old, size_t count, size_t size), (old, count, size))
WRAP(void *, aligned_alloc, nullptr, (size_t alignment, size_t size), (alignment, size))
WRAP(char *, strdup, nullptr, (const char *text), (text))
WRAP(char *, strndup, nullptr, (const char *text, size_t size), (text, size))
WRAP(int, vasprintf, -1, (char **out, const char *format, va_list list), (out, format, list))
WRAP(void *, mmap, MAP_FAILED, (void *at, size_t size, int access, int flags, int fd, off_t offset),
     (at, size, access, flags, fd, offset))
WRAP(int, pthread_create, EAGAIN,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument),
     (thread, attributes, run, argument))

int __wrap_asprintf(char **out, const char *format, ...);
int __wrap_asprintf(char **out, const char *format, ...)
{
    va_list list;
    va_start(list, format);
    int size = __wrap_vasprintf(out, format, list);
    va_end(list);
    return size;
}

static void *session_malloc(size_t size, void *)
{
    return __wrap_malloc(size);
}

static void session_free(void *data, void *)
{
    free(data);
}

static void *session_calloc(size_t count, size_t size, void *)
{
    return __wrap_calloc(count, size);
}

static void *session_realloc(void *old, size_t size, void *)
{
    return __wrap_realloc(old, size);
}

static nghttp2_mem session_memory = {nullptr, session_malloc, session_free, session_calloc,
                                     session_realloc};

#define WRAP_SESSION(side)                                                                      \
    typeof(nghttp2_session_##side##_new2) __wrap_nghttp2_session_##side##_new2;                 \
    int __wrap_nghttp2_session_##side##_new2(nghttp2_session **out,                             \
                                             const nghttp2_session_callbacks *callbacks,        \
                                             void *context, const nghttp2_option *option)       \
    {                                                                                           \
        return nghttp2_session_##side##_new3(out, callbacks, context, option, &session_memory); \
    }

WRAP_SESSION(client)
WRAP_SESSION(server)

void alloc_fault_install(void)
{
    json_set_alloc_funcs(__wrap_malloc, free);
    /* realloc is exempt: libuv uses it here only for its watcher table, and aborts on failure. */
    uv_replace_allocator(__wrap_malloc, __real_realloc, __wrap_calloc, free);

    void *frame;
    backtrace(&frame, 1); /* The first call loads libgcc, which allocates. */
}

void alloc_fault_start_exempt_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    if (__real_pthread_create(thread, nullptr, run, argument) != 0) {
        abort();
    }
}
/* NOLINTEND(*-reserved-identifier, cert-dcl*, bugprone-macro-parentheses) */
