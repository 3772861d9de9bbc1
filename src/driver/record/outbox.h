/* Holds the driver's actions until a record that includes their cause is stored. A driver that dies
 * has then told nobody anything that its successor does not know. No I/O is done here. */
#ifndef SHOAL_DRIVER_RECORD_OUTBOX_H
#define SHOAL_DRIVER_RECORD_OUTBOX_H

/* Embedded in the object that describes the action. */
typedef struct shoal_held_action {
    /* Called once. Performs the action unless `is_cancelled`, and frees it in any case. */
    void (*run)(struct shoal_held_action *action, bool is_cancelled);
    void *stream; /* The stream that it acts on, or null. */
    struct shoal_held_action *prev, *next;
} shoal_held_action;

/* Initialize it with `{}`. */
typedef struct shoal_outbox {
    bool is_stale;   /* The state has changed since the last record was made. Callers may set it. */
    bool is_storing; /* Between shoal_outbox_begin_store and shoal_outbox_end_store. */
    shoal_held_action *storing; /* Those that the record being stored covers. */
    shoal_held_action *waiting; /* Those that need the next record. */
} shoal_outbox;

/* Holds `action`, and marks the record as stale. Actions run in the order in which they are added.
 */
void shoal_outbox_add(shoal_outbox *outbox, shoal_held_action *action);

/* Returns whether the caller must now make a record and store it: the last one is stale, and is not
 * being stored. */
[[nodiscard]] bool shoal_outbox_begin_store(shoal_outbox *outbox);

/* Runs the actions that the record covers. Call it only if the record is durable and no higher
 * term had begun by then. */
void shoal_outbox_end_store(shoal_outbox *outbox);

/* Cancels the actions on `stream`. */
void shoal_outbox_cancel_stream(shoal_outbox *outbox, const void *stream);

void shoal_outbox_cancel_all(shoal_outbox *outbox);

/* Returns whether everything that has happened is stored. */
static inline bool shoal_outbox_is_idle(const shoal_outbox *outbox)
{
    return !outbox->is_stale && !outbox->is_storing;
}

#endif
