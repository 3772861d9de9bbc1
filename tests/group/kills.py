"""Killing members during a call, and the invariants that must hold afterwards."""

import os
import random

from group.scripted_job import (
    BLOCK_COLLECTIVES,
    COLLECTIVES,
    KINDS,
    ROOTED_COLLECTIVES,
    build_call,
    collect_replies,
    exclude,
    get_ids,
    inject_fault,
    run_and_assert_ok,
    send_all,
)

SMALL_COUNT, MEDIUM_COUNT, LARGE_COUNT = 3, 3001, 300_001

# scripts/soak sets both.
SEED = os.environ.get("KILL_SEED", "0")
DENSITY = int(os.environ.get("KILL_DENSITY", "1"))


def create_rng(request):
    return random.Random(f"{SEED} {request.node.name}")


def sample_fractions(rng, count):
    """Returns stratified random fractions between 0 and 1, shuffled."""
    count *= DENSITY
    return rng.sample([(i + rng.random()) / count for i in range(count)], count)


def choose_call(rng):
    kind = rng.choice(["allreduce"] * 6 + COLLECTIVES)
    return build_call(
        kind, rng.choice([SMALL_COUNT, MEDIUM_COUNT, LARGE_COUNT]), in_place=rng.random() < 0.7
    )


def count_stages(members, command):
    """Runs the call, and returns each member's number of stages."""
    send_all(members, command | {"inject": True})
    replies = [member.read_reply() for member in members]
    assert all(reply.code == "OK" for reply in replies), replies
    return {reply.process: reply.stages for reply in replies}


def run_with_kills(members, command, stages):
    """Runs the call and kills each key of `stages` at its stage. Returns the survivors' reply."""
    survivors = exclude(members, *stages)
    for victim, stage in stages.items():
        victim.send(inject_fault(command, stage))
    return check_survivors(members, survivors, command)


def check_survivors(members, survivors, command):
    send_all(survivors, command, build_call("allreduce", 5))
    target_call, next_call = collect_replies(survivors)
    removed = get_ids(exclude(members, *survivors))
    kind = KINDS[command["kind"]]
    if target_call.code == "ABORTED":
        lost_root = (
            kind in ROOTED_COLLECTIVES
            and members[command.get("root", 0)].member in target_call.lost
        )
        assert lost_root or (kind in BLOCK_COLLECTIVES and target_call.lost), target_call
    else:
        assert target_call.code == "OK", target_call
    assert target_call.members == [
        member for member in get_ids(members) if member not in target_call.lost
    ], target_call
    assert (next_call.code, next_call.members) == ("OK", get_ids(survivors)), next_call
    assert sorted(target_call.lost + next_call.lost) == removed, (target_call, next_call)
    return target_call


def kill_random_member(members, command, fraction, rng):
    """Kills a random member, often the root, at `fraction` of the call. Returns the survivors."""
    root = rng.randrange(len(members))
    victim = members[root] if rng.random() < 0.4 else rng.choice(members)
    command = command | {"root": root}
    run_and_assert_ok(members, command)  # Opens the links, so the count excludes their setup.
    stages = count_stages(members, command)[victim]
    run_with_kills(
        members, command | {"seed": command["seed"] + 1}, {victim: int(fraction * stages)}
    )
    return exclude(members, victim)
