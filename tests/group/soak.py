"""Tests that take too long for scripts/test. scripts/soak runs them."""

import pytest
from group.kills import choose_call, count_stages, create_rng, run_with_kills
from group.scripted_job import admit_joiners, build_call, exclude, run_and_assert_ok, run_first_sync

KILL_COUNT = 1000


def measure_footprint(process):
    """Returns resident MiB, the descriptor count and the mapping count."""
    return (
        int(process.read_status_field("VmRSS").split()[0]) / 1024,
        len(list(process.get_proc_path("fd").iterdir())),
        len(process.get_proc_path("maps").read_text().splitlines()),
    )


@pytest.mark.parametrize("layout", ["mixed"])
def test_a_thousand_random_kills_in_one_job(start_job, request, layout):
    """Checks every call of every member. One member is never killed, and must not leak."""
    rng = create_rng(request)
    job = start_job("1:6", f"--restarts={KILL_COUNT}")
    members = job.open()
    run_first_sync(members)
    long_lived = members[0]
    footprints = []
    for _ in range(KILL_COUNT):
        if joiners := job.accept_new_tasks(at_least=4 - len(members)):
            members = admit_joiners(members, joiners)
        target_call = choose_call(rng) | {"root": rng.randrange(len(members))}
        victim = rng.choice(members[1:])
        run_and_assert_ok(members, *(choose_call(rng) for _ in range(3)))
        stages = count_stages(members, target_call)[victim]
        run_with_kills(members, target_call, {victim: rng.randrange(stages)})
        members = exclude(members, victim)
        victim.close()
        footprints.append(measure_footprint(long_lived))

    early, late = (
        map(max, zip(*part, strict=True)) for part in (footprints[:200], footprints[-200:])
    )
    for name, before, after in zip(("MiB", "descriptors", "mappings"), early, late, strict=True):
        print(f"{name}: {before:.0f} in the first 200 kills, {after:.0f} in the last")
        assert after <= before + 8


@pytest.mark.parametrize("layout", ["shm", "tcp"])
def test_an_allreduce_of_more_than_2_to_the_32_elements(start_job, layout):
    run_and_assert_ok(
        start_job(2).open(), build_call("allreduce", 2**32 + 12_345, "uint8", in_place=True)
    )
