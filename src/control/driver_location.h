/* How an agent tells its tasks where the driver is now. SHOAL_DRIVER is fixed when a task starts,
 * so the agent also keeps the address in a file in memory, and SHOAL_DRIVER_FILE has its path in
 * /proc. A task that cannot read the file still finds a new driver that has the old address. */
#ifndef SHOAL_CONTROL_DRIVER_LOCATION_H
#define SHOAL_CONTROL_DRIVER_LOCATION_H

#include "rpc/net/address.h"

#define SHOAL_DRIVER_FILE_VARIABLE "SHOAL_DRIVER_FILE"

constexpr size_t SHOAL_DRIVER_FILE_PATH_BYTES = 64;

typedef struct shoal_driver_location {
    uint64_t term;
    uint64_t driver_timeout_ms;
    char address[SHOAL_ADDRESS_TEXT_BYTES]; /* Numeric "host:port". */
} shoal_driver_location;

/* Creates an empty file, and sets `path`, which is valid until the caller closes `*fd`. */
[[nodiscard]] shoal_code shoal_driver_file_create(int *fd, char path[SHOAL_DRIVER_FILE_PATH_BYTES],
                                                  shoal_error *error);

/* Replaces the file's contents. A failure leaves the tasks with the previous address. */
void shoal_driver_file_write(int fd, const shoal_driver_location *location);

/* Returns false if `path` is not such a file, or is being written. */
[[nodiscard]] bool shoal_driver_file_read(const char *path, shoal_driver_location *out);

/* Returns the value of SHOAL_DRIVER_FILE if `driver_address` is that of SHOAL_DRIVER, and otherwise
 * null: the caller then uses another driver than that of the job in which it runs. */
const char *shoal_driver_file_find(const char *driver_address);

#endif
