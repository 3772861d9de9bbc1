"""ElasticTrainer and ElasticStrategy on a GPU, compared with their frameworks in one process."""

import pytest
import torch
from frameworks import lightning_program, trainer_program
from frameworks.conftest import launcher  # noqa: F401
from frameworks.launcher import assert_same_results
from pytorch.devices import configure_member
from pytorch.forks import Fork
from torch.utils._pytree import tree_map_only


@pytest.mark.parametrize(
    ("program", "options"),
    [(trainer_program, {"use_cpu": False}), (lightning_program, {"accelerator": "cuda"})],
    ids=["trainer", "lightning"],
)
def test_replacement_joins_after_a_kill(launcher, tmp_path, program, options):  # noqa: F811
    def train(output_directory, on_event, **overrides):
        configure_member()
        result = program.train(output_directory, on_event, dropout=0, **options, **overrides)
        assert torch.cuda.max_memory_allocated() > 0
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    reference = Fork(lambda: train(tmp_path / "reference", lambda *_: None, is_elastic=False))
    on_event = launcher.make_killer(("step", 4, 0))
    job = launcher.start_function("-n 3:3", lambda: train(launcher.output_directory, on_event))
    results = launcher.get_results(job)
    assert len(results) == 3 and not launcher.is_first_time("step", 4, 0)
    assert_same_results(results, reference.get_result(), tolerance=1e-3)
    assert_same_results([result["weights"] for result in results], results[0]["weights"], 0)
