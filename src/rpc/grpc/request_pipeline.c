#include "rpc/grpc/request_pipeline.h"

void shoal_pipeline_push(shoal_request_pipeline *pipeline, shoal_pipeline_entry *entry)
{
    entry->next = nullptr;
    *(pipeline->head != nullptr ? &pipeline->tail->next : &pipeline->head) = entry;
    pipeline->tail = entry;

    if (pipeline->state == SHOAL_PIPELINE_OPEN) {
        pipeline->ops->send(pipeline, entry);
    } else if (pipeline->state == SHOAL_PIPELINE_CLOSED) {
        pipeline->state = SHOAL_PIPELINE_OPENING;
        pipeline->ops->open(pipeline);
    }
}

void shoal_pipeline_on_open(shoal_request_pipeline *pipeline)
{
    pipeline->state = SHOAL_PIPELINE_OPEN;
    for (shoal_pipeline_entry *entry = pipeline->head; entry != nullptr; entry = entry->next) {
        pipeline->ops->send(pipeline, entry);
    }
}

void shoal_pipeline_on_interruption(shoal_request_pipeline *pipeline)
{
    pipeline->state = SHOAL_PIPELINE_OPENING;
}

bool shoal_pipeline_on_reply(shoal_request_pipeline *pipeline, shoal_message *reply)
{
    shoal_pipeline_entry *entry = pipeline->head;
    if (pipeline->state != SHOAL_PIPELINE_OPEN || entry == nullptr) {
        return false;
    }
    pipeline->head = entry->next;
    pipeline->ops->complete(pipeline, entry, reply, nullptr);
    return true;
}

void shoal_pipeline_on_failure(shoal_request_pipeline *pipeline, const shoal_error *failure)
{
    /* The pipeline is reset first, so that a request pushed by `complete` opens a new stream. */
    shoal_pipeline_entry *entry = pipeline->head;
    pipeline->head = nullptr;
    pipeline->state = SHOAL_PIPELINE_CLOSED;
    while (entry != nullptr) {
        shoal_pipeline_entry *next = entry->next;
        pipeline->ops->complete(pipeline, entry, nullptr, failure);
        entry = next;
    }
}
