#include "group/control/driver_session.h"

#include <stdlib.h>

#include "base/array.h"
#include "rpc/protobuf/clone.h"

static uint64_t get_group(const Shoal__FromMember *message)
{
    return message->message_case == SHOAL__FROM_MEMBER__MESSAGE_REPORT ? message->report->group : 0;
}

static void drop_message(shoal_driver_session *session, Shoal__FromMember__MessageCase type,
                         uint64_t group)
{
    size_t kept_count = 0;
    for (size_t i = 0; i < session->retained_count; i++) {
        Shoal__FromMember *message = session->retained[i];
        if (message->message_case == type && get_group(message) == group) {
            shoal__from_member__free_unpacked(message, nullptr);
        } else {
            session->retained[kept_count++] = message;
        }
    }
    session->retained_count = kept_count;
}

bool shoal_driver_session_retain(shoal_driver_session *session, const Shoal__FromMember *message)
{
    drop_message(session, message->message_case, get_group(message));
    if (!SHOAL_ARRAY_RESERVE(session->retained, session->retained_capacity,
                             session->retained_count + 1)) {
        return false;
    }
    Shoal__FromMember *copy = shoal_proto_clone(&message->base);
    if (copy == nullptr) {
        return false;
    }
    if (copy->message_case == SHOAL__FROM_MEMBER__MESSAGE_REPORT) {
        copy->report->is_repeated = true;
    }
    session->retained[session->retained_count++] = copy;
    return true;
}

void shoal_driver_session_drop_report(shoal_driver_session *session, uint64_t group)
{
    drop_message(session, SHOAL__FROM_MEMBER__MESSAGE_REPORT, group);
}

void shoal_driver_session_record_decision(shoal_driver_session *session,
                                          const Shoal__Decision *decision)
{
    session->decision_sequence = decision->sequence;
    shoal_driver_session_drop_report(session, decision->group);
}

void shoal_driver_session_clear(shoal_driver_session *session)
{
    for (size_t i = 0; i < session->retained_count; i++) {
        shoal__from_member__free_unpacked(session->retained[i], nullptr);
    }
    free(session->retained);
    *session = (shoal_driver_session){};
}
