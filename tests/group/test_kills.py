"""Members of an elastic job die at every stage of a call. fault_injector.h defines a stage."""

import itertools
import signal

import pytest
from group.kills import (
    LARGE_COUNT,
    MEDIUM_COUNT,
    SMALL_COUNT,
    check_survivors,
    choose_call,
    count_stages,
    create_rng,
    kill_random_member,
    run_with_kills,
    sample_fractions,
)
from group.scripted_job import (
    BLOCK_COLLECTIVES,
    COLLECTIVES,
    Job,
    admit_joiners,
    assert_fails,
    assert_same_reply,
    build_call,
    build_command,
    collect_replies,
    exclude,
    get_ids,
    inject_fault,
    make_async,
    run_and_assert_ok,
    run_first_sync,
    send_all,
)


@pytest.fixture
def new_job(bin_dir, layout):
    return lambda size, *options: Job(bin_dir, size, "--restarts=0", *options, layout=layout)


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_a_kill_at_every_stage(new_job, request, kind):
    rng = create_rng(request)
    counts = [SMALL_COUNT, LARGE_COUNT // 3 if kind in BLOCK_COLLECTIVES else LARGE_COUNT]
    cases = [
        (build_call(kind, count, in_place=in_place, queued=rng.random() < 0.1), fraction)
        for count in counts + [MEDIUM_COUNT] * (kind == "allreduce")
        for in_place in (False, True)
        for fraction in sample_fractions(rng, 10 if kind == "allreduce" else 4)
    ]
    rng.shuffle(cases)
    while cases:
        with new_job("1:5") as job:
            members = job.open()
            while cases and len(members) > 1:
                members = kill_random_member(members, *cases.pop(), rng)
            assert job.finish() == 0


def test_two_kills_in_one_call(new_job, request):
    rng = create_rng(request)
    for fraction in sample_fractions(rng, 6):
        with new_job("1:6") as job:
            members = job.open()
            while len(members) > 2:
                target_call = choose_call(rng)
                stages = count_stages(members, target_call)
                first, second = rng.sample(members, 2)
                kill_stages = {
                    first: fraction * stages[first],
                    second: rng.random() * stages[second],
                }
                run_with_kills(
                    members,
                    target_call,
                    {victim: int(stage) for victim, stage in kill_stages.items()},
                )
                members = exclude(members, first, second)


def test_kill_at_every_stage_of_recovery(new_job, request):
    rng = create_rng(request)
    for fraction in sample_fractions(rng, 12):
        with new_job("1:6") as job:
            *members, first = job.open()
            target_call = build_call(
                "allreduce", rng.choice([SMALL_COUNT, LARGE_COUNT]), in_place=True
            )
            run_and_assert_ok([*members, first], target_call)
            first.kill()
            stages = count_stages(members, target_call)
            while len(members) > 2:
                first, second = rng.sample(members, 2)
                kill_stages = {first: rng.randrange(40), second: int(fraction * stages[second])}
                run_with_kills(members, target_call, kill_stages)
                members = exclude(members, first, second)


@pytest.mark.parametrize("count", [SMALL_COUNT, LARGE_COUNT])
def test_a_member_dies_while_a_recovery_waits_for_it(start_job, layout, count):
    members = start_job("1:4", "--restarts=0").open()
    run_and_assert_ok(members, build_call("allreduce", count))
    members[0].freeze()
    members[1].kill()
    members[2].send(build_call("allreduce", count, in_place=True, seed=1))
    members[3].send(build_call("allreduce", count, in_place=True, seed=1))
    assert members[2].is_busy()
    members[0].kill()
    assert collect_replies(members[2:])[0].lost == [0, 1]


@pytest.mark.parametrize("kind", ["reduce", "broadcast", "broadcast_bytes"])
def test_the_loss_of_any_other_member_does_not_abort_a_rooted_call(start_job, layout, kind):
    """Some victims are inner nodes of the tree, and their subtrees must still contribute."""
    members = start_job("1:8", "--restarts=0").open()
    for rank, count in zip((4, 2, 1, 3), itertools.cycle([SMALL_COUNT, LARGE_COUNT])):
        survivors = exclude(members, members[rank])
        members[rank].kill()
        target_call = check_survivors(members, survivors, build_call(kind, count, in_place=True))
        assert (target_call.code, target_call.members) == ("OK", get_ids(survivors))
        members = survivors


@pytest.mark.parametrize("queued", [False, True])
def test_kill_during_consecutive_calls(new_job, request, queued):
    """Members make back-to-back blocking calls, or have all their calls queued at once."""
    rng = create_rng(request)
    for _ in sample_fractions(rng, 3):
        with new_job("1:5") as job:
            members = job.open()
            while len(members) > 2:
                calls = [
                    choose_call(rng) | {"root": rng.randrange(2), "queued": queued}
                    for _ in range(8)
                ]
                calls.append(build_call("barrier"))
                kill_index = rng.randrange(8)
                victim = members.pop(rng.randrange(len(members)))
                victim.send(
                    *calls[:kill_index], inject_fault(calls[kill_index], rng.randrange(300))
                )
                if queued:
                    run_and_assert_ok(
                        members, *(make_async(c, request=n) for n, c in enumerate(calls))
                    )
                    calls = [build_command("wait", request=n) for n in range(len(calls))]
                send_all(members, *calls)
                replies = collect_replies(members)
                for reply in replies:
                    assert reply.code in ("OK", "ABORTED"), reply.message
                assert [lost for reply in replies for lost in reply.lost] == [victim.member]
                assert (replies[-1].code, replies[-1].members) == ("OK", get_ids(members))


def test_a_fixed_job_has_one_outcome_at_any_stage(new_job, request):
    rng = create_rng(request)
    for fraction in sample_fractions(rng, 8):
        with new_job(3) as job:
            *members, task = job.accept_tasks()
            # The launcher would stop the others immediately if it supervised the victim.
            members = job.open([*members, job.clone_task(task)])
            target_call = choose_call(rng)
            run_and_assert_ok(members, target_call)
            stages = count_stages(members, target_call)
            victim = members.pop()
            victim.send(inject_fault(target_call, int(fraction * stages[victim])))
            send_all(members, target_call)
            assert collect_replies(members)[0].code in ("OK", "UNAVAILABLE")
            for reply in assert_fails(members, build_call("barrier"), "UNAVAILABLE"):
                assert "member 2" in reply.message


def test_kill_at_every_stage_of_the_first_sync(new_job, request):
    rng = create_rng(request)
    sync = build_call("sync", LARGE_COUNT)
    with new_job("1:3") as job:
        stages = max(count_stages(job.open(), sync).values())
    for fraction in sample_fractions(rng, 6):
        with new_job("1:3") as job:
            source, *others = job.open()
            victim = others.pop(rng.randrange(2))
            source.send(sync)
            others[0].send(sync | {"lacks_state": True})
            victim.send(inject_fault(sync | {"lacks_state": True}, int(fraction * stages)))
            assert collect_replies([source, *others])[0].code == "OK"
            assert run_and_assert_ok([source, *others], build_call("barrier")).members == get_ids(
                [source, *others]
            )


def test_a_first_sync_that_loses_rank_0_never_mixes_two_states(new_job, request):
    sync = build_call("sync", 4 * LARGE_COUNT, lacks_state=True, inexact=True)

    def get_state_after(stage):
        with new_job("1:3") as job:
            source, *others = members = job.open()
            run_and_assert_ok(members, build_call("barrier"))
            source.send(inject_fault(sync, stage))
            send_all(others, sync)
            (state,) = {(reply.code, reply.digest) for reply in (p.read_reply() for p in others)}
            return state

    with new_job("1:3") as job:
        source, *others = members = job.open()
        run_and_assert_ok(members, build_call("barrier"))
        send_all(others, sync)
        complete = source.request(sync | {"inject": True})
    states = {("OK", complete.digest), get_state_after(1)}
    assert len(states) == 2
    for fraction in sample_fractions(create_rng(request), 4):
        assert get_state_after(int(fraction * complete.stages)) in states


@pytest.mark.parametrize("victim_role", ["joiner", "source"])
def test_kill_during_state_transfer(bin_dir, layout, request, victim_role):
    rng = create_rng(request)
    sync = build_call("sync", LARGE_COUNT)
    stages = None  # Counted in the first iteration, which injects no fault.
    for fraction in [None, *sample_fractions(rng, 4)]:
        # Below its minimum size the group blocks in sync, so that call admits the joiner.
        with Job(bin_dir, "3:3", "--restarts=2", layout=layout) as job:
            *members, task = job.open()
            run_first_sync([*members, task], LARGE_COUNT)
            task.kill()
            run_and_assert_ok(members, build_call("barrier"))
            joiner = job.accept_task()
            victim = joiner if victim_role == "joiner" else members[0]
            for process in (*members, joiner):
                own_call = sync | {"lacks_state": process is joiner, "inject": True}
                if process is victim and stages:
                    own_call = inject_fault(own_call, int(fraction * stages))
                process.send(*[build_command("open")] * (process is joiner), own_call)
            if stages is None:
                stages = victim.read_reply().stages
                continue
            finish_admission(job, exclude([*members, joiner], victim), sync)


def finish_admission(job, survivors, sync):
    """The sync may complete with the victim, without it, or with its replacement, member 4."""
    replacement = job.accept_task()
    replacement.send(build_command("open"), sync | {"lacks_state": True})
    outcome = assert_same_reply([process.read_reply() for process in survivors])
    assert outcome.code == "OK"
    while 4 not in outcome.members:
        outcome = run_and_assert_ok(survivors, build_call("barrier"), sync)
    assert replacement.read_reply().code == "OK"
    all_members = [*survivors, replacement]
    assert run_and_assert_ok(all_members, build_call("allreduce", SMALL_COUNT)).members == sorted(
        get_ids(all_members)
    )


def test_evicted_member_that_resumes_fails_without_affecting_survivors(start_job, layout, request):
    rng = create_rng(request)
    fractions = sample_fractions(rng, 6)
    while fractions:
        # The jobs run concurrently, so that their heartbeat timeouts overlap.
        jobs = [freeze_member(start_job, rng, fractions.pop()) for _ in range(6)]
        for job, task, frozen, survivors, target_call in jobs:
            check_survivors([*survivors, frozen], survivors, target_call)
            task.wait_for_exit()
            send_all(survivors, *(target_call | {"seed": seed} for seed in range(10)))
            frozen.send_signal(signal.SIGCONT)
            assert frozen.read_reply().code == "UNAVAILABLE"
            assert all((r.code, r.members) == ("OK", [0, 1]) for r in collect_replies(survivors))
            assert get_ids(admit_joiners(survivors, [job.accept_task()])) == [0, 1, 3]
            assert job.finish() == 0


def freeze_member(start_job, rng, fraction):
    job = start_job("1:3", "--heartbeat-timeout=3s")
    *survivors, task = job.accept_tasks()
    frozen = job.clone_task(task)  # The launcher kills the task, but not its clone.
    members = job.open([*survivors, frozen])
    run_first_sync(members)
    target_call = build_call("allreduce", rng.choice([SMALL_COUNT, LARGE_COUNT]), in_place=True)
    stage = int(fraction * count_stages(members, target_call)[frozen])
    frozen.send(
        inject_fault(target_call, stage, signal.SIGSTOP), build_call("allreduce", SMALL_COUNT)
    )
    return job, task, frozen, survivors, target_call
