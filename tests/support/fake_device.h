/* A device that runs the fake model, and aborts if the engine breaks a contract of kernels/ops.h.
 * Like a GPU, it bakes arguments into graphs and can run its queue late. */
#ifndef GANNET_TESTS_SUPPORT_FAKE_DEVICE_H
#define GANNET_TESTS_SUPPORT_FAKE_DEVICE_H

#include "kernels/device.h"
#include "tests/support/fake_model.h"

enum fake_timing {
    FAKE_HOST,  /* is_host */
    FAKE_EAGER, /* work is done as soon as it is enqueued */
    FAKE_LAZY,  /* work is done only when it is waited for */
    FAKE_TIMINGS,
};

struct fake_counts {
    int n_copies;
    size_t last_copy_bytes;
    int n_page_copies;
    int n_graphs;
    int n_replays;
    int n_rows;           /* in all steps, padding aside */
    int last_n_rows;      /* padding included */
    int n_sharing_passes; /* enqueued or captured with prefixes */
    int n_state_writes;   /* by runs that do more than add to their journal */
    int most_marks_pending;
};

struct device *fake_device_open(enum fake_timing timing);
struct fake_counts fake_device_counts(struct device *device);
/* Makes about one later sample in `odds` differ from the model's, as a draft model's would. */
void fake_device_blur(struct device *device, int odds);
/* From now on it reports no free memory. */
void fake_device_fill(struct device *device);
/* Makes every later event_wait fail. Any thread. */
void fake_device_break(struct device *device);
/* While held, event_wait blocks. Any thread. */
void fake_device_hold(struct device *device, bool is_held);

#endif
