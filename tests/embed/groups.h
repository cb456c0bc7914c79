/* What the C tests of groups share: the neighbours on a ring of ranks, and one group at a time. */

#include "check.h"

static int left, right;
static rankweave_group group;

static inline void find_neighbours(void) { left = (rank + size - 1) % size, right = (rank + 1) % size; }

static inline void begin(void) { OK(rankweave_group_create(context, &group)); }

static inline void end(void) {
    OK(rankweave_group_wait(group));
    OK(rankweave_group_destroy(group));
}
