/* Planted failures, and a count of what has not been freed. Linking this wraps the allocator of
 * everything that is linked statically beside it. */
#ifndef MOE_TESTS_CORE_FAULTS_H
#define MOE_TESTS_CORE_FAULTS_H

#include <moe/driver.h>

#include <stdatomic.h>
#include <stdbool.h>

extern atomic_long countdown; /* the event that takes it to zero fails */
extern atomic_long live_objects;

/* Counts an event. */
bool fails(void);

/* Counts a new object, unless it is null. */
void *counted(void *object);

/* For a driver whose runtime asks `fails` before each step, and then fails with a message that
 * holds `planted`. Returns the program's exit status, which is 77 if there is no device. */
int test_runtime_failures(const moe_driver *driver, const char *planted);

#endif
