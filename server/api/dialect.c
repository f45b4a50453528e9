#include "server/api/dialect.h"

void order_free(struct order *order) {
    if (order->reply != NULL) {
        order->dialect->free_reply(order->reply);
    }
    completion_free(&order->completion);
}
