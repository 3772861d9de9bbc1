#include "driver/common/actions.h"

#include <stdio.h>

void shoal_actions_record_event(const shoal_actions *actions, shoal_event_kind kind,
                                shoal_log_level level, const shoal_task *task, const char *format,
                                ...)
{
    char text[2 * SHOAL_ERROR_BYTES_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    actions->record_event(actions->context,
                          &(shoal_event){.kind = kind, .level = level, .task = task, .text = text});
}
