#include "text/tokenizer/pair_map.h"

#include <stdlib.h>

#include "base/memory.h"

void pair_map_init(struct pair_map *map, size_t max_pairs) {
    size_t n_slots = 1;
    while (n_slots <= 2 * max_pairs) {
        n_slots *= 2;
    }
    map->slots = memory_new(n_slots, sizeof *map->slots);
    map->mask = n_slots - 1;
    for (size_t i = 0; i < n_slots; i++) {
        map->slots[i].value = PAIR_ABSENT;
    }
}

void pair_map_free(struct pair_map *map) {
    free(map->slots);
}
