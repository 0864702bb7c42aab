import re
import subprocess
import tarfile

import pytest
import yaml

from tests.launch.sandbox import AWKWARD, BUCKET, TOKEN

RUN = ("gke.sh", "run", "--name=pod", "--image=registry/opd:1")


def parts(manifest):
    (slices,) = yaml.safe_load(manifest)["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    pod = job["template"]["spec"]
    return slices, job, pod, pod["containers"][0]


def as_kubernetes_expands(argument):
    return re.sub(r"\$\$|\$\(.*?\)", lambda m: "$" if m[0] == "$$" else "EXPANDED", argument)


def test_arguments_survive_and_the_token_is_only_in_the_secret(box):
    command = (*RUN, "--accelerator=v6e-16", "--slices=2", "--spot", "--", BUCKET, *AWKWARD)
    box.run(*command)
    manifest = (box.fake / "manifest").read_text()
    slices, _, pod, container = parts(manifest)
    assert [as_kubernetes_expands(word) for word in container["args"]] == [BUCKET, *AWKWARD]
    assert slices["replicas"] == 2
    assert pod["nodeSelector"]["cloud.google.com/gke-spot"] == "true"
    assert "not-a-real" not in manifest
    secret = container["envFrom"][0]["secretRef"]["name"]
    assert (box.fake / f"secret-{secret}/HF_TOKEN").read_text() == TOKEN

    assert "Delete it first" in box.run(*command, code=2)
    assert len(box.calls("delete secret")) == 1  # The live run kept its secret.
    box.run("gke.sh", "delete", "--name=pod")
    assert box.calls(f"delete jobset/pod secret/{secret}")


@pytest.mark.parametrize(
    ("options", "label", "topology", "hosts", "chips"),
    [
        (["--accelerator=v5e-32"], "tpu-v5-lite-podslice", "4x8", 8, 4),
        (["--accelerator=v5p-16"], "tpu-v5p-slice", "2x2x2", 2, 4),
        (["--accelerator=v6e-8", "--chips-per-host=8"], "tpu-v6e-slice", "2x4", 1, 8),
    ],
)
def test_a_dry_run_prints_the_manifest_of_the_slice(box, options, label, topology, hosts, chips):
    _, job, pod, container = parts(box.run(*RUN, *options, "--dry-run", "--", BUCKET))
    assert list(pod["nodeSelector"].values()) == [label, topology]
    assert job["parallelism"] == job["completions"] == hosts
    assert container["resources"]["limits"] == {"google.com/tpu": chips}
    assert not box.calls()


def test_exit_codes_choose_the_restart(box):
    manifest = box.run(*RUN, "--accelerator=v6e-16", "--restarts=5", "--dry-run", "--", BUCKET)
    policy = yaml.safe_load(manifest)["spec"]["failurePolicy"]
    listed = parts(manifest)[1]["podFailurePolicy"]["rules"][-1]["onExitCodes"]["values"]

    def action(code):
        reason = "PodFailurePolicy" if code in listed else "BackoffLimitExceeded"
        message = f"Container opd for pod a/b failed with exit code {code} matching FailJob rule"
        for rule in policy["rules"]:
            patterns = "|".join(rule.get("onJobFailureMessagePatterns", []))
            if reason in rule["onJobFailureReasons"] and re.search(patterns, message):
                return rule["action"]
        return policy["maxRestarts"]

    assert [*map(action, (2, 143, 1))] == ["FailJobSet", "RestartJobSetAndIgnoreMaxRestarts", 5]


@pytest.mark.parametrize(("ending", "code", "starts"), [("true", 0, 1), ("exit 143", 1, 0)])
def test_a_pod_runs_the_set_up_command_first(box, ending, code, starts):
    setup = f"""--setup=echo "$(echo it)'s $HOSTNAME" >done; {ending}"""
    manifest = box.run(*RUN, "--accelerator=v6e-16", setup, "--dry-run", "--", BUCKET, *AWKWARD)
    container = parts(manifest)[3]
    command = [*map(as_kubernetes_expands, container["command"] + container["args"])]
    (box.fake / "bin/python").symlink_to("python3")
    pod = subprocess.run(command, cwd=box.checkout, env=box.env | {"HOSTNAME": "pod"})
    assert pod.returncode == code
    assert (box.checkout / "done").read_text() == "it's pod\n"
    assert [*map(box.arguments, box.starts())] == starts * [[BUCKET, *AWKWARD]]


def test_extras_are_refused_where_they_would_be_ignored(box):
    assert "gke.sh image" in box.run(*RUN, "--extras=wandb", "--", BUCKET, code=2)


def test_a_topology_of_another_size_is_refused(box):
    output = box.run(*RUN, "--accelerator=v6e-16", "--topology=2x4", "--", BUCKET, code=2)
    assert "--topology of its size" in output


def test_the_image_is_built_from_the_checkout_without_its_secrets(box):
    box.run("gke.sh", "image", "--image=registry/opd:1", "--extras=wandb")
    assert box.calls("--build-arg=EXTRAS=tpu,wandb")
    with tarfile.open(box.fake / "context.tgz") as context:
        names = context.getnames()
    assert {"./launch/Dockerfile", "./my config.py"} <= {*names}
    assert "./.env" not in names
    assert box.calls("docker push registry/opd:1")
