/* Embedding tables: rows that are addressed by any int64 key, and exist only once they are used.
 *
 * A table's keys are distributed over all the servers of a client, which must run Shoal's native
 * engine. Calls have the ordering and the failures that <shoal/client.h> describes. */
#ifndef SHOAL_EMBEDDING_TABLE_H
#define SHOAL_EMBEDDING_TABLE_H

#include <shoal/client.h>

typedef struct shoal_embedding_table shoal_embedding_table;

/* The distribution of the elements of a new row. They depend only on the seed, the key and their
 * index in the row. */
typedef enum shoal_initializer_kind {
    SHOAL_INITIALIZER_CONSTANT, /* `offset`. */
    SHOAL_INITIALIZER_UNIFORM,  /* Between `offset` and `offset + scale`. */
    SHOAL_INITIALIZER_NORMAL,   /* With the mean `offset` and the standard deviation `scale`. */
} shoal_initializer_kind;

/* Set `struct_size` to the size of the struct, and `dimension`. Zero is the default of the rest. */
typedef struct shoal_embedding_table_options {
    size_t struct_size;
    uint32_t dimension; /* The elements of a row: 1 to 65,536. */
    shoal_dtype dtype;  /* SHOAL_FLOAT32, the default, or SHOAL_FLOAT64. */

    /* Zeros by default. */
    shoal_initializer_kind initializer;
    double offset;
    double scale;
    uint64_t seed;

    /* If above 1, a key gets a row only once it has occurred this often in additions and steps.
     * Until then it reads as its initial value, and its updates are dropped. */
    uint32_t admit_after;

    /* Unless 0, a key is forgotten once this many updates of the table have not included it. */
    uint32_t expire_after;
} shoal_embedding_table_options;

/* Finds the table `name`, or creates it. An existing table must have the same dimension, and the
 * same value of each option that is not left at its default. Sets `*created`, unless it is NULL, to
 * whether this call created the table. Tables and variables have separate names. The client owns
 * `*out`. */
SHOAL_API shoal_code shoal_client_embedding_table(shoal_client *client, const char *name,
                                                  const shoal_embedding_table_options *options,
                                                  shoal_embedding_table **out, bool *created,
                                                  shoal_error *error);

/* Valid for as long as the table is. The options are those that it was created with. */
SHOAL_API const char *shoal_embedding_table_name(const shoal_embedding_table *table);
SHOAL_API const shoal_embedding_table_options *
shoal_embedding_table_get_options(const shoal_embedding_table *table);

/* Both copy the rows of `ids` to `out`, whose `size_bytes` must match exactly. A key without a row
 * reads as its initial value. Gather gives it a row, unless the table has `admit_after`; lookup
 * changes nothing. */
SHOAL_API shoal_code shoal_embedding_table_gather(shoal_embedding_table *table, const int64_t *ids,
                                                  size_t id_count, void *out, size_t size_bytes,
                                                  shoal_error *error);
SHOAL_API shoal_code shoal_embedding_table_lookup(shoal_embedding_table *table, const int64_t *ids,
                                                  size_t id_count, void *out, size_t size_bytes,
                                                  shoal_error *error);

/* Queued updates, as for the rows of a variable. Each is atomic within a shard. An assignment
 * admits its keys at once, and the last row of a repeated key wins. */
SHOAL_API shoal_code shoal_embedding_table_assign(shoal_embedding_table *table, const int64_t *ids,
                                                  size_t id_count, const shoal_array *rows,
                                                  shoal_error *error);
SHOAL_API shoal_code shoal_embedding_table_scatter_add(shoal_embedding_table *table,
                                                       const int64_t *ids, size_t id_count,
                                                       const shoal_array *rows, shoal_error *error);
SHOAL_API shoal_code shoal_embedding_table_step(shoal_embedding_table *table,
                                                const shoal_optimizer *optimizer,
                                                const int64_t *ids, size_t id_count,
                                                const shoal_array *gradient, shoal_error *error);

/* Returns the number of keys that have a row, on all shards. */
SHOAL_API shoal_code shoal_embedding_table_count_rows(shoal_embedding_table *table,
                                                      uint64_t *row_count, shoal_error *error);

#endif
