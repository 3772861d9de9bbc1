/* An intrusive circular doubly linked list, whose head is a sentinel link. Unlike with utlist, an
 * item can be removed without a pointer to its list, which calls and deferred tasks rely on. */
#ifndef SHOAL_RPC_GRPC_LIST_H
#define SHOAL_RPC_GRPC_LIST_H

typedef struct shoal_list {
    struct shoal_list *next;
    struct shoal_list *previous;
} shoal_list;

static inline void shoal_list_init(shoal_list *link)
{
    link->next = link;
    link->previous = link;
}

/* For an item's link, returns whether the item is in no list. */
static inline bool shoal_list_is_empty(const shoal_list *list)
{
    return list->next == list;
}

static inline void shoal_list_append(shoal_list *list, shoal_list *link)
{
    link->next = list;
    link->previous = list->previous;
    list->previous->next = link;
    list->previous = link;
}

/* Does nothing if `link` is in no list. */
static inline void shoal_list_remove(shoal_list *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    shoal_list_init(link);
}

#endif
