import json
import re
import runpy

from python.clusters import open_servers
from python_jobs import ROOT, make_job_prefix, make_python_command, run_command
from pytorch.forks import Fork

EXAMPLES = ROOT / "examples"


def test_digits_accuracy_is_unchanged_by_a_killed_member():
    example = str(EXAMPLES / "elastic_digits.py")
    program = f"""
    import hashlib, itertools, os, runpy, torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    if os.environ["SHOAL_TASK_INDEX"] == os.environ["SHOAL_ATTEMPT"] == "0":
        steps = itertools.count()
        register_optimizer_step_post_hook(lambda *_: next(steps) == 99 and os.kill(os.getpid(), 9))
    names = runpy.run_path({example!r})
    weights = torch.nn.utils.parameters_to_vector(names["model"].parameters()).detach().numpy()
    print("task", os.environ["SHOAL_TASK_INDEX"], "attempt", os.environ["SHOAL_ATTEMPT"], end=" ")
    print("has", hashlib.sha256(weights).hexdigest())
    """
    baseline_accuracy = Fork(lambda: runpy.run_path(example)["accuracy"].item()).get_result()
    output = run_command([*make_job_prefix("2:2"), *make_python_command(program)])

    attempts = re.findall(r"task (\d) attempt (\d) has (\w+)", output)
    assert sorted(attempt[:2] for attempt in attempts) == [("0", "1"), ("1", "0")]
    assert attempts[0][2] == attempts[1][2]
    accuracy = float(re.search(r"epoch 29: accuracy (\S+) with members \(1, 2\)", output)[1])
    assert baseline_accuracy > 0.95 and abs(accuracy - baseline_accuracy) < 0.01


def test_the_recommender_is_trained_on_two_servers():
    with open_servers(2) as addresses:
        env = {"TF_CONFIG": json.dumps({"cluster": {"ps": addresses}})}
        fork = Fork(lambda: runpy.run_path(EXAMPLES / "torch_embedding.py")["accuracy"], env=env)
        assert fork.get_result() > 0.85
