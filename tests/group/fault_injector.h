/* Kills or stops a member at any stage of a call, without a hook in the library.
 *
 * The scripted member's copy of src/group is instrumented to report each basic block that any
 * thread enters. A stage is the 1st, 2nd, 4th, 8th... visit to a block, so each step of the
 * protocol is one stage, and a long loop or wait is a few. */
#ifndef SHOAL_TESTS_GROUP_FAULT_INJECTOR_H
#define SHOAL_TESTS_GROUP_FAULT_INJECTOR_H

#include <stdint.h>

/* Starts counting stages. Unless `signal` is 0, the process raises it at stage number `stage`. */
void fault_injector_arm(uint32_t stage, int signal);

/* Raises the signal if its stage was not reached. Returns the number of stages counted. */
uint32_t fault_injector_disarm(void);

#endif
