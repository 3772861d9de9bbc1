/* A group's options, with defaults taken from environment variables. */
#ifndef SHOAL_GROUP_CONTROL_SETTINGS_H
#define SHOAL_GROUP_CONTROL_SETTINGS_H

#include <shoal/group.h>

/* Strings are borrowed from the caller's options or from the environment. */
typedef struct shoal_settings {
    shoal_group_options options; /* `driver` is nullptr for a standalone group. */
    bool shares_memory;          /* False if the transport is "tcp". */
} shoal_settings;

/* Completes and validates `requested`, which may be nullptr. */
[[nodiscard]] shoal_code shoal_settings_read(const shoal_group_options *requested,
                                             shoal_settings *out, shoal_error *error);

#endif
