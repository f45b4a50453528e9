/* A device whose model is a hash, for testing the engine without arithmetic. A row's result depends
 * on every cache entry and history token before it, so a wrong page, slot or position changes the
 * answer. Like a GPU, it bakes arguments into recordings and can run its queue late. */
#ifndef GANNET_TESTS_SUPPORT_FAKE_DEVICE_H
#define GANNET_TESTS_SUPPORT_FAKE_DEVICE_H

#include "engine/model/model.h"
#include "engine/request.h"
#include "kernels/device.h"

enum {
    FAKE_VOCABULARY = 24,
    /* Never drawn. From its position on, a sequence's logits are not finite. */
    FAKE_POISON = FAKE_VOCABULARY - 1,
    FAKE_CONTEXT = 256,
};

enum fake_timing {
    FAKE_HOST,  /* is_host */
    FAKE_EAGER, /* work is done as soon as it is enqueued */
    FAKE_LAZY,  /* work is done only when it is waited for */
    FAKE_TIMINGS,
};

struct fake_counts {
    int n_copies;
    size_t last_copy_bytes;
    int n_recordings;
    int n_replays;
    int last_n_rows; /* padding included */
    int most_marks_pending;
};

struct model *fake_model_new(void);
void fake_model_free(struct model *model);

struct device *fake_device_open(enum fake_timing timing);
struct fake_counts fake_device_counts(struct device *device);
/* Makes every later event_wait fail. Any thread. */
void fake_device_break(struct device *device);
/* While held, event_wait blocks. Any thread. */
void fake_device_hold(struct device *device, bool is_held);

/* The events that the request must get, worked out with no engine. Returns how many; `events` has
 * room for FAKE_CONTEXT. */
int fake_answer(const struct request *request, struct event *events);

#endif
