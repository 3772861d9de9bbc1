"""Disturbs both frameworks' runs, and compares weights, logs and counters with undisturbed ones."""

import os
import signal
import subprocess

import pytest
from frameworks import lightning_program, trainer_program
from frameworks.launcher import (
    TERMINATED_STATUS,
    assert_same_results,
    is_first_attempt,
    kill_self,
    list_steps,
    train_alone,
    train_undisturbed,
)

stream_in_soak = pytest.mark.parametrize(
    "is_stream", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["map-style", "stream"]
)


@pytest.fixture(params=[trainer_program, lightning_program], ids=["trainer", "lightning"])
def program(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["map-style", "stream"])
def is_stream(request):
    return request.param


def assert_undisturbed_results(launcher, job, program, is_stream=False):
    results = launcher.get_results(job)
    assert_same_results(results, train_undisturbed(program, is_stream=is_stream))
    return results


@stream_in_soak
def test_an_undisturbed_run_equals_one_process_with_the_global_batch(tmp_path, program, is_stream):
    options = {"is_stream": is_stream, "dropout": 0}
    expected = train_alone(program, tmp_path, is_elastic=False, **options)
    assert_same_results([train_undisturbed(program, **options)], expected)


@stream_in_soak
def test_survivors_continue_after_kills(launcher, program, is_stream):
    on_event = launcher.make_killer(("step", 2, 0), ("step", 7, 1))
    options = {"enable_progress_bar": True} if program is lightning_program else {}
    job = launcher.start("-n 1:3 --restarts 0", program, on_event, is_stream=is_stream, **options)
    assert len(assert_undisturbed_results(launcher, job, program, is_stream)) == 1


def test_replacements_join_after_kills_in_a_step_an_evaluation_and_a_save(
    launcher, program, is_stream
):
    def on_event(name, step, rank):
        is_due = step >= {"step": 1, "evaluate": 4, "save": 9, "test": 99}[name]
        if is_due and rank == 0 and launcher.is_first_time(name):
            kill_self()

    job = launcher.start("-n 3:3", program, on_event, is_stream=is_stream)
    assert len(assert_undisturbed_results(launcher, job, program, is_stream)) == 3
    assert len(job.wait_for_output("event save 9 on rank 0")) == 2


def test_scaling_leaves_the_result_unchanged(launcher, program, is_stream):
    def on_event(name, step, rank):
        if name == "step" and rank == 0 and step in (1, 6) and launcher.is_first_time(step):
            command = ["shoal", "scale", os.environ["SHOAL_JOB"], "2" if step == 1 else "3"]
            subprocess.run(command, check=True)
        if name == "step" and rank == 0 and step == 8 and launcher.is_first_time(step):
            kill_self()  # With no restarts, the survivor must wait for the added member.

    job = launcher.start("-n 2:3 --restarts 0", program, on_event, is_stream=is_stream)
    assert len(assert_undisturbed_results(launcher, job, program, is_stream)) == 2


def terminate_job_at(terminated_step):
    """Returns an `on_event` that sends SIGTERM to each member, in a step."""

    def on_event(name, step, _rank):
        if (name, step) == ("step", terminated_step):
            signal.raise_signal(signal.SIGTERM)

    return on_event


def test_a_terminated_job_saves_and_resumes_at_another_size(launcher, program, is_stream):
    on_event = terminate_job_at(4)
    job = launcher.start("-n 3:3 --restarts 0", program, on_event, is_stream=is_stream)
    job.assert_exit(TERMINATED_STATUS)

    job = launcher.start("-n 2", program, is_stream=is_stream)
    assert_undisturbed_results(launcher, job, program, is_stream)
    assert min(list_steps(job)) == 5


def test_a_job_that_loses_all_members_resumes(launcher, program, is_stream):
    def on_event(name, step, _rank):
        if (name, step) == ("step", 7) and is_first_attempt():
            kill_self()

    job = launcher.start("-n 3:3 --restarts 1", program, on_event, is_stream=is_stream)
    assert_undisturbed_results(launcher, job, program, is_stream)
    steps = list_steps(job)
    assert steps.count(6) == 2 * steps.count(5)


def test_a_job_that_loses_all_members_before_a_checkpoint_fails(launcher, program):
    def on_event(name, step, _rank):
        if (name, step) == ("step", 1) and is_first_attempt():
            kill_self()

    job = launcher.start("-n 2:2 --restarts 1", program, on_event)
    job.assert_exit(128 + signal.SIGKILL)
    assert "all members were lost before a checkpoint was saved" in job.err


def test_losing_all_members_during_a_save_loses_no_checkpoint(launcher, program):
    def on_event(name, step, rank):
        is_due = (name, step) == ("save", 9)  # Each successor of rank 0 repeats the save.
        if is_due and is_first_attempt():
            kill_self()

    job = launcher.start("-n 3:3 --restarts 1", program, on_event)
    assert_undisturbed_results(launcher, job, program)
    steps = list_steps(job)
    assert steps.count(6) == 2 * steps.count(5)


@pytest.mark.soak
def test_rank_0_is_lost_in_the_evaluation_after_training(launcher, program):
    on_event = launcher.make_killer(("test", program.STEP_COUNT, 0))
    job = launcher.start("-n 1:3 --restarts 0", program, on_event)
    assert len(assert_undisturbed_results(launcher, job, program)) == 2
    assert {"model.safetensors", "final.ckpt"} & set(os.listdir(launcher.output_directory))
