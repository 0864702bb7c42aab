import re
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


def test_a_topology_of_another_size_is_refused(box):
    output = box.run(*RUN, "--accelerator=v6e-16", "--topology=2x4", "--", BUCKET, code=2)
    assert "--topology of its size" in output


def test_the_image_is_built_from_the_checkout_without_its_secrets(box):
    box.run("gke.sh", "image", "--image=registry/opd:1")
    with tarfile.open(box.fake / "context.tgz") as context:
        names = context.getnames()
    assert {"./launch/Dockerfile", "./my config.py"} <= {*names}
    assert "./.env" not in names
    assert box.calls("docker push registry/opd:1")
