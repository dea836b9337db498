"""What `deploy slurm` prints and refuses, without a Slurm."""

import launching
from deploying import deploy, refusal
from launching import write


def test_missing_environment_is_named(tmp_path):
    script = write(tmp_path / "job.sbatch", deploy("slurm", "a.py"))

    outcome = launching.execute(["/bin/bash", script], env={"PATH": tmp_path})

    assert outcome.status == 127 and "Activate its environment" in outcome.stderr


def test_an_image_is_accepted_with_a_note(capfd):
    assert deploy("slurm", "--image=din:1", "a.py") == deploy("slurm", "a.py")
    assert capfd.readouterr().err.count("--image is not used") == 1


def test_a_bad_name_is_refused(capfd):
    assert "names the log" in refusal(capfd, "slurm", "--name=a\nb", "a.py")
