"""A recipe simulates its job at the real size, before it writes anything."""

import pytest

from everyrank import BadInput
from tests import harness
from tests.cuda.simulate.scripts import DDP, script

pytestmark = [pytest.mark.cuda, pytest.mark.full]
#: Each recipe's flags for a job, and the GPUs of that job.
JOBS = {
    "slurm": ("--nodes 2 --gpu H100", "16 × H100"),
    "hyperpod_slinky": ("--nodes 2", "2 × A10G"),
    "kuberay": ("--workers 2 --platform eks --efs fs-0123abcd --gpu L4", "2 × L4"),
    "sagemaker": ("--hosts 2", "8 × A10G"),
}


def write_job(folder, source, *flags, name="slurm"):
    (folder / "train.py").write_text(source)
    own = ("--script", folder / "train.py", "--simulate", *JOBS[name][0].split())
    harness.write_job(name, folder / "job", *own, *flags)


@pytest.mark.rotates(1)
@pytest.mark.parametrize("name", JOBS)
def test_it_prints_the_memory_and_the_time(name, tmp_path, capsys):
    write_job(tmp_path, script(), name=name)
    output = capsys.readouterr().out
    assert JOBS[name][1] in output and "Simulated: it starts" in output and "A step takes" in output


def test_a_hang_is_refused_unless_the_simulation_is_skipped(tmp_path):
    source = script(each_step="if rank == 0: dist.barrier()")
    with pytest.raises(BadInput, match="Rank 0 calls barrier"):
        write_job(tmp_path, source)
    assert not (tmp_path / "job/job.sbatch").exists()
    write_job(tmp_path, source, "--no-simulate")
    assert (tmp_path / "job/job.sbatch").exists()


def test_a_secret_that_only_the_cluster_has_does_not_stop_the_job(tmp_path, capsys):
    write_job(tmp_path, script(f'os.environ["MY_TOKEN"]\n{DDP}'), "--secret", "MY_TOKEN")
    assert "Not simulated: on this machine, rank 0 stops with KeyError" in capsys.readouterr().out
    assert (tmp_path / "job/job.sbatch").exists()
