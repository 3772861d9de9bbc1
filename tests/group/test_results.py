"""Every collective, data type and op matches a reference computation."""

import random

import pytest
from group.scripted_job import (
    BLOCK_COLLECTIVES,
    COLLECTIVES,
    DTYPES,
    KIB,
    LAYOUTS,
    MIB,
    OPS,
    REDUCTIONS,
    assert_fails,
    assert_same_reply,
    build_call,
    build_command,
    build_random_call,
    collect_replies,
    make_async,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)

# With fewer than three members, the mixed layout is one of the others.
GROUPS = [
    (1, "shm"),
    (2, "shm"),
    (2, "tcp"),
    *((n, layout) for n in (3, 5, 16) for layout in LAYOUTS),
]


def is_valid_pair(dtype, op):
    if dtype.startswith("complex"):
        return op in ("sum", "avg")
    if dtype == "bool":
        return op in ("min", "max", "and", "or", "xor")
    return "int" in dtype or op not in ("and", "or", "xor")


@pytest.mark.parametrize("size, layout", GROUPS)
def test_every_type_op_and_collective(start_job, size, layout):
    rng = random.Random(size)
    pairs = [(dtype, op) for dtype in DTYPES for op in OPS[:-1] if is_valid_pair(dtype, op)]
    cases = [(kind, *pair) for kind in REDUCTIONS for pair in [*pairs, ("uint32", "custom")]]
    cases += [(kind, dtype) for kind in COLLECTIVES if kind not in REDUCTIONS for dtype in DTYPES]
    counts = [(0, 1, 3), (77, 1001)] + [(20_011, 70_001)] * (size < 16)
    commands = [
        build_random_call(rng, size, kind, rng.choice(count_choices), *rest)
        for kind, *rest in cases
        for count_choices in counts
    ]
    run_and_assert_ok(start_job(size).open(), *commands)


@pytest.mark.parametrize("size, layout", GROUPS)
def test_sizes_around_every_threshold(start_job, size, layout):
    rng = random.Random(size)
    thresholds = [24, 48, *(2**bits for bits in range(3, 21 if size < 16 else 18))]
    commands = [
        build_random_call(rng, size, kind, threshold // element_bytes + step, *arguments)
        for kind in COLLECTIVES[1:]
        for threshold in thresholds
        for step in (-1, 0, 1)
        for element_bytes, *arguments in [
            rng.choice([(1, "uint8"), (2, "float16"), (4, "float32")])
        ]
        if kind not in BLOCK_COLLECTIVES or threshold * size <= 2 * MIB
    ]
    rng.shuffle(commands)
    run_and_assert_ok(start_job(size).open(), *commands)


@pytest.mark.parametrize("size, layout", [group for group in GROUPS if group[0] in (2, 3)])
def test_large_buffers(start_job, size, layout):
    rng = random.Random(size)
    count = 9 * MIB // 4 + 3
    commands = [build_random_call(rng, size, kind, count) for kind in COLLECTIVES]
    commands += [build_call("allreduce", count, in_place=in_place) for in_place in (False, True)]
    commands += [
        build_random_call(rng, size, kind, count // 3, "uint32", "custom") for kind in REDUCTIONS
    ]
    run_and_assert_ok(start_job(f"1:{size}").open(), *commands)


def test_results_are_bitwise_deterministic(start_job, layout):
    commands = [build_call("allreduce", count, inexact=True) for count in (5, 3000, 400_001)]
    digests = []
    for job_index in range(2):
        members = start_job(5).open()
        for repeat in range(3):
            # The result must not depend on the arrival order or the calling thread.
            send_all(
                members[::-1] if job_index else members,
                *(command | {"queued": repeat} for command in commands),
            )
            digests.append([reply.digest for reply in collect_replies(members)])
    assert all(digests[0]) and digests == [digests[0]] * len(digests)


def test_calls_complete_in_the_order_of_issue(start_job, layout):
    rng = random.Random(1)
    members = start_job(3).open()
    commands = [
        build_random_call(rng, 3, kind, n) for n in (200_000, 1, 900) for kind in COLLECTIVES
    ]
    run_and_assert_ok(
        members,
        *(make_async(command, request) for request, command in enumerate(commands)),
        build_call("barrier"),
    )
    for request in reversed(range(len(commands))):
        assert all(
            member.request(build_command("test", request=request)).done for member in members
        )
        run_and_assert_ok(members, build_command("wait", request=request))


def test_async_call_progresses_in_the_background(start_job, layout):
    idle, *others = start_job(3).open()
    allreduce = build_call("allreduce", MIB)
    assert not idle.request(make_async(allreduce), build_command("test")).done
    run_and_assert_ok(others, allreduce)
    assert idle.request(build_command("wait")).code == "OK"


@pytest.mark.parametrize("count", [0, 5, 300_001])
def test_the_first_sync_copies_rank_0s_state(start_job, layout, count):
    run_first_sync(start_job(3).open(), count)


@pytest.mark.parametrize("count", [2, 100 * KIB])
@pytest.mark.parametrize("size", ["3", "2:3"])
def test_mismatched_calls_fail_on_all_members_and_report_both_values(
    start_job, layout, size, count
):
    members = start_job(size).open()
    common_call = build_call("reduce", count, in_place=True)
    differences = [
        (build_call("allreduce", count), "allreduce", "reduce"),
        (build_call("barrier"), "barrier", "reduce"),
        (build_call("reduce", count + 1), str(count + 1), str(count)),
        (build_call("reduce", 70_003), "70003", str(count)),
        (build_call("reduce", count, "int32"), "int32", "float32"),
        (build_call("reduce", count, op="max"), "max", "sum"),
        (build_call("reduce", count, root=2), "2", "root"),
    ]
    for index, (different_call, *expected_words) in enumerate(differences):
        for rank, member in enumerate(members):
            member.send(different_call if rank == index % 3 else common_call)
        replies = [member.read_reply() for member in members]
        assert assert_same_reply(replies).code == "INVALID_ARGUMENT", replies
        assert all(word in reply.message for word in expected_words for reply in replies), replies
        run_and_assert_ok(members, common_call)


@pytest.mark.parametrize("kind", BLOCK_COLLECTIVES)
def test_mismatched_block_counts_fail_on_all_members(start_job, layout, kind):
    members = start_job(3).open()
    for count in (8, 40_000):
        blocks = build_call(kind, count, unequal=True, seed=2)
        for member in members:
            member.send(blocks | {"count": count + 2 * (member is members[1])})
        assert collect_replies(members)[0].code == "INVALID_ARGUMENT"
        run_and_assert_ok(members, blocks)


def test_invalid_dtype_and_op_pair_is_rejected(start_job):
    members = start_job(2).open()
    for dtype in DTYPES:
        for op in (op for op in OPS[:-1] if not is_valid_pair(dtype, op)):
            for reply in assert_fails(
                members, build_call("allreduce", 4, dtype, op), "INVALID_ARGUMENT"
            ):
                assert dtype in reply.message and op in reply.message
    run_and_assert_ok(members, build_call("allreduce", 4))


def test_invalid_argument_on_one_member_fails_the_call_on_all(start_job, layout):
    members = start_job(3).open()
    for member in members:
        member.send(build_call("broadcast", 10, root=7 if member is members[2] else 0))
    assert collect_replies(members)[0].code == "INVALID_ARGUMENT"
    run_and_assert_ok(members, build_call("broadcast", 10))
