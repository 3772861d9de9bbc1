"""Send and receive, and subgroups."""

import random

import pytest
from group.kills import count_stages, create_rng, sample_fractions
from group.scripted_job import (
    COLLECTIVES,
    KIB,
    MIB,
    admit_joiners,
    assert_fails,
    build_call,
    build_command,
    collect_replies,
    get_ids,
    inject_fault,
    make_async,
    run_and_assert_ok,
    run_first_sync,
    send_all,
    wait_until,
)

ANY_SOURCE = 2**32 - 1


def build_message(size_bytes, sender, receiver, **fields):
    """Returns the send and receive commands. `sender` and `receiver` are ranks."""
    send = build_call("send", size_bytes, "uint8", root=receiver, **fields)
    return send, build_call(
        "receive", size_bytes, "uint8", root=sender, **fields | {"seed": send["seed"]}
    )


def assert_all_ok(process):
    replies = process.read_replies()
    assert all(reply.code == "OK" for reply in replies), replies
    return replies


def test_messages_of_every_size_arrive_in_order(start_job, layout):
    sender, _, receiver = start_job(3).open()
    sizes = [0, *(2**bits + step for bits in range(1, 22) for step in (-1, 0, 1)), 9 * MIB + 1]
    random.Random(1).shuffle(sizes)
    sends, receives = zip(*(build_message(n, 0, 2, misalignment=n % 5) for n in sizes), strict=True)
    sender.send(*sends)
    receiver.send(*(receive | {"count": receive["count"] + 9} for receive in receives))
    assert_all_ok(sender)
    assert [(reply.source, reply.count) for reply in assert_all_ok(receiver)] == [
        (0, n) for n in sizes
    ]


@pytest.mark.parametrize("size_bytes", [10, 3 * MIB])
def test_tags_match_in_any_order_independently_of_collectives(start_job, layout, size_bytes):
    sender, _, receiver = members = start_job(3).open()
    sends, receives = zip(
        *(build_message(size_bytes, 0, 2, tag=2**40 + n) for n in range(4)), strict=True
    )
    sender.request(*(make_async(send, request) for request, send in enumerate(sends)))
    run_and_assert_ok(members, build_call("allreduce", 1000))
    receiver.send(*reversed(receives))
    assert_all_ok(receiver)
    sender.send(*(build_command("wait", request=request) for request in range(4)))
    assert_all_ok(sender)


@pytest.mark.parametrize("size_bytes", [10, 3 * MIB])
def test_concurrent_ring_exchange(start_job, layout, size_bytes):
    members = start_job(5).open()
    for rank, member in enumerate(members):
        send, receive = build_message(size_bytes, (rank - 1) % 5, (rank + 1) % 5, seed=7)
        member.send(make_async(receive), send, build_command("wait"))
    for member in members:
        assert_all_ok(member)


def test_a_receive_from_any_source_reports_the_source(start_job, layout):
    receiver, *senders = start_job(4).open()
    send, receive = build_message(100 * KIB, ANY_SOURCE, 0)
    send_all(senders, send)
    receiver.send(*[receive] * 3)
    assert sorted(reply.source for reply in assert_all_ok(receiver)) == [1, 2, 3]


@pytest.mark.parametrize("size_bytes", [10, MIB])
def test_oversized_message_remains_queued(start_job, layout, size_bytes):
    sender, _, receiver = start_job(3).open()
    send, receive = build_message(size_bytes, 0, 2)
    sender.send(send)
    reply = receiver.request(receive | {"count": size_bytes - 1})
    assert reply.code == "INVALID_ARGUMENT" and str(size_bytes) in reply.message
    assert (receiver.request(receive).code, sender.read_reply().code) == ("OK", "OK")


def test_message_is_received_after_its_sender_exits(start_job, layout):
    job = start_job(3)
    sender, _, receiver = job.open()
    send, receive = build_message(100, 0, 2)
    sender.send(send, build_command("exit"))
    job.wait_for_state(sender, "completed")
    assert receiver.request(receive).code == "OK"
    assert receiver.request(receive).code == "UNAVAILABLE"


def test_a_peer_that_dies_at_any_stage_ends_the_wait(start_job, layout, request):
    rng = create_rng(request)
    for fraction in sample_fractions(rng, 2):
        survivor, *victims = start_job("1:5", "--restarts=0").open()
        for rank, victim in enumerate(victims, 1):
            size_bytes = 10 if rank < 3 else 3 * MIB
            own_call, peer_call = (
                build_message(size_bytes, 0, rank)
                if rank % 2
                else build_message(size_bytes, rank, 0)[::-1]
            )
            survivor.send(own_call)
            stages = count_stages([victim], peer_call)[victim]
            assert survivor.read_reply().code == "OK"
            victim.send(inject_fault(peer_call, int(fraction * stages)))
            assert survivor.request(own_call).code in ("OK", "ABORTED")
            victim.wait_for_exit()
            assert survivor.request(build_message(10, rank, 0)[1]).code == "ABORTED"
        assert run_and_assert_ok([survivor], build_call("barrier")).members == [0]


def test_the_links_of_lost_senders_are_closed(start_job, layout):
    job = start_job("1:4", "--restarts=0")
    receiver, *senders = members = job.open()

    def count_descriptors():
        return len(list(receiver.get_proc_path("fd").iterdir()))

    before = count_descriptors()
    for rank, sender in enumerate(senders, 1):
        send, receive = build_message(100, rank, 0)
        assert sender.request(send, send).code == "OK"
        # The receiver consumes none, one or both of the messages.
        for _ in range(rank - 1):
            assert receiver.request(receive).code == "OK"
    for sender in senders:
        sender.kill()
    assert run_and_assert_ok([receiver], build_call("barrier")).lost == get_ids(members[1:])
    wait_until(lambda: count_descriptors() <= before, "the links are closed")


def create_subgroup(members, ranks, group_index=1):
    subgroup = [members[rank] for rank in ranks]
    run_and_assert_ok(subgroup, build_command("subgroup", group=group_index, ranks=ranks))
    return subgroup


def test_subgroups_run_every_collective_concurrently(start_job, layout):
    members = start_job(5).open()
    for group_index, ranks in enumerate([[4, 0, 2], [1, 3], [2, 3, 4, 0, 1], [3], [4, 0, 2]], 1):
        subgroup = create_subgroup(members, ranks, group_index)
        calls = [
            build_call(k, n, group=group_index, root=len(ranks) - 1)
            for k in COLLECTIVES
            for n in (3, 70_000)
        ]
        assert run_and_assert_ok(subgroup, *calls).members == ranks
    send_all([members[4], members[0], members[2]], build_call("allreduce", 5, group=1))
    run_and_assert_ok([members[1], members[3]], build_call("allreduce", MIB, group=2))
    assert collect_replies([members[4], members[0], members[2]])[0].code == "OK"
    run_and_assert_ok(members, build_call("allreduce", 5))


def test_a_subgroup_has_its_own_ranks_for_messages_and_further_subgroups(start_job, layout):
    subgroup = create_subgroup(start_job(4).open(), [3, 1, 0])
    send, receive = build_message(1000, 0, 2, group=1)
    subgroup[0].send(send)
    assert (subgroup[2].request(receive).source, subgroup[0].read_reply().code) == (0, "OK")
    inner = [subgroup[2], subgroup[0]]
    run_and_assert_ok(inner, build_command("subgroup", parent=1, group=2, ranks=[2, 0]))
    assert run_and_assert_ok(inner, build_call("allreduce", 9, group=2)).members == [0, 3]


def test_subgroup_aborts_on_member_loss_and_can_be_recreated(start_job, layout):
    job = start_job("2:5")
    members = job.open()
    run_first_sync(members)
    *left, victim = create_subgroup(members, [0, 1, 2])
    right = create_subgroup(members, [3, 4])
    run_and_assert_ok([*left, victim], build_call("allreduce", 100_000, group=1))
    victim.kill()
    for _ in range(2):
        assert_fails(left, build_call("allreduce", 100_000, group=1, in_place=True), "ABORTED")
    run_and_assert_ok(right, build_call("allreduce", 5, group=1))

    members = admit_joiners(left + right, [job.accept_task()])
    run_and_assert_ok(right, build_call("allreduce", 5, group=1))
    left = create_subgroup(members, [0, 1, 4], 2)
    assert (
        run_and_assert_ok(left, build_call("allreduce", 100_000, group=2)).members
        == get_ids(left)
        == [0, 1, 5]
    )


@pytest.mark.parametrize("size, closing_rank, code", [(3, 0, "UNAVAILABLE"), ("1:3", 2, "ABORTED")])
def test_a_subgroup_that_one_member_closes_unused_fails_on_the_others(
    start_job, layout, size, closing_rank, code
):
    members = start_job(size).open()
    subgroup = create_subgroup(members, [0, 1, 2])
    assert subgroup.pop(closing_rank).request(build_command("close", group=1)).code == "OK"
    for reply in assert_fails(subgroup, build_call("allreduce", 5, group=1), code):
        assert f"member {closing_rank} " in reply.message and "closed the subgroup" in reply.message
    large = build_message(32 * MIB, 1, closing_rank, group=1)[0]
    assert members[1].request(large).code == code
    assert run_and_assert_ok(members, build_call("allreduce", 5)).epoch == 0


def test_scale_down_aborts_receives_and_subgroup_calls(start_job):
    job = start_job("1:2")
    survivor, removed_member = members = job.open()
    run_first_sync(members)
    create_subgroup(members, [0, 1])
    survivor.request(make_async(build_message(100, 1, 0)[1]))
    job.run_command("scale", 1)
    while True:
        send_all(members, build_call("barrier"), build_call("sync", 100))
        if (survivor.read_reply().code, removed_member.read_reply().code) == ("OK", "CANCELLED"):
            break
    assert survivor.request(build_command("wait")).code == "ABORTED"
    assert survivor.request(build_call("barrier", group=1)).code == "ABORTED"


def test_a_subgroups_call_has_one_outcome_whenever_a_member_dies(start_job, layout, request):
    rng = create_rng(request)
    for fraction in sample_fractions(rng, 5):
        members = create_subgroup(start_job("1:4", "--restarts=0").open(), [3, 0, 2])
        target_call = build_call("allreduce", rng.choice([3, 300_000]), group=1, in_place=True)
        run_and_assert_ok(members, target_call)
        stages = count_stages(members, target_call)
        victim = members.pop(rng.randrange(3))
        victim.send(inject_fault(target_call, int(fraction * stages[victim])))
        send_all(members, target_call)
        assert collect_replies(members)[0].code in ("OK", "ABORTED")
