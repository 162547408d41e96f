"""Applies the S3 module and the AWS example to a moto server, and uses what they made."""

import json
from fnmatch import fnmatchcase

import boto3
import pytest
import torch
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer

import cloudckpt

PROVIDER = {
    "region": "us-east-1",
    "access_key": "testing",
    "secret_key": "testing-secret",
    "s3_use_path_style": True,
    "skip_credentials_validation": True,
    "skip_metadata_api_check": True,
    "skip_requesting_account_id": True,
    "max_retries": 1,
}

# From the S3 API reference. An operation that is missing here fails the test.
ACTIONS = {
    "ListObjectsV2": "s3:ListBucket",
    "HeadBucket": "s3:ListBucket",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject",
    "PutObject": "s3:PutObject",
    "CreateMultipartUpload": "s3:PutObject",
    "UploadPart": "s3:PutObject",
    "CompleteMultipartUpload": "s3:PutObject",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
    "DeleteObject": "s3:DeleteObject",
    "DeleteObjects": "s3:DeleteObject",
}


class Policy:
    """moto does not enforce IAM. These policies need no more than actions, wildcards and Deny."""

    def __init__(self, iam, arn):
        version = iam.get_policy(PolicyArn=arn)["Policy"]["DefaultVersionId"]
        document = iam.get_policy_version(PolicyArn=arn, VersionId=version)["PolicyVersion"]["Document"]
        self.statements = document["Statement"]
        assert not any("Condition" in statement for statement in self.statements)
        self.actions = {action for s in self.statements if s["Effect"] == "Allow" for action in s["Action"]}

    def allows(self, action, path):
        return {"Allow"} == {
            s["Effect"]
            for s in self.statements
            if action in s["Action"] and any(fnmatchcase(f"arn:aws:s3:::{path}", r) for r in s["Resource"])
        }


class Recorder:
    """Notes the IAM action and resource of every S3 call, and fails the operations in `broken`."""

    def __init__(self, monkeypatch):
        self.calls, self.broken = [], set()
        send = BaseClient._make_api_call

        def record(client, operation, arguments):
            bucket, objects = arguments["Bucket"], arguments.get("Delete", {}).get("Objects", [arguments])
            self.calls += [(operation, f"{bucket}/{o['Key']}" if "Key" in o else bucket) for o in objects]
            if operation in self.broken:
                reply = {"Error": {"Code": "InternalError"}, "ResponseMetadata": {"HTTPStatusCode": 500}}
                raise ClientError(reply, operation)
            return send(client, operation, arguments)

        monkeypatch.setattr(BaseClient, "_make_api_call", record)

    def assert_needs_exactly(self, policy):
        needed = {(ACTIONS[operation], path) for operation, path in self.calls}
        assert [need for need in needed if not policy.allows(*need)] == []
        assert {action for action, _ in needed} == policy.actions
        self.calls = []


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(scope="module")
def aws(endpoint):
    return lambda service: boto3.client(service, endpoint_url=endpoint)


@pytest.fixture(scope="module")
def on_moto(terraform, endpoint):
    # The proxy keeps on loopback any request for which the provider makes up a host name.
    proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], endpoint)
    return lambda *args: terraform(*args, AWS_ENDPOINT_URL=endpoint, NO_PROXY="", no_proxy="", **proxies)


@pytest.fixture(scope="module")
def outputs(terraform_copy, on_moto, aws):
    (terraform_copy / "modules/s3/moto.tf.json").write_text(json.dumps({"provider": {"aws": PROVIDER}}))
    variables = ["-var=bucket=ckpt", "-var=backup_region=eu-west-1", "-var=keep_deleted_days=3"]
    on_moto("modules/s3", "apply", "-auto-approve", *variables)
    # moto ignores this condition, and so would deny every request, with TLS or without.
    for bucket in ("ckpt", "ckpt-backup"):
        (statement,) = json.loads(aws("s3").get_bucket_policy(Bucket=bucket)["Policy"])["Statement"]
        assert statement["Condition"] == {"Bool": {"aws:SecureTransport": "false"}}
        aws("s3").delete_bucket_policy(Bucket=bucket)
    printed = json.loads(on_moto("modules/s3", "output", "-json"))
    return {name: output["value"] for name, output in printed.items()}


@pytest.fixture
def policies(outputs, aws):
    return {role: Policy(aws("iam"), arn) for role, arn in outputs["policy_arns"].items()}


def test_the_trainer_and_the_reader_may_do_exactly_what_they_need(
    outputs, policies, endpoint, aws, monkeypatch
):
    s3, uri, backup = aws("s3"), outputs["uri"], outputs["backup_uri"]
    options = outputs["storage_options"] | {"endpoint_url": endpoint}
    backup_options = outputs["backup_storage_options"] | {"endpoint_url": endpoint}

    def checkpointer():
        return cloudckpt.Checkpointer(
            uri,
            backup=backup,
            keep_last=1,
            storage_options=options,
            backup_storage_options=backup_options,
            tuning=cloudckpt.Tuning(retry_for=0, concurrency=2),
        )

    def state(step):
        return {"weights": torch.arange(5_000_000, dtype=torch.float32) + step}  # two parts

    with monkeypatch.context() as patch:
        recorder = Recorder(patch)
        with checkpointer() as ckpt:
            assert ckpt.restore(state(0)) is None
            ckpt.save(1, state(1))
            ckpt.wait()
            recorder.broken = {"UploadPart", "AbortMultipartUpload"}
            with pytest.raises(cloudckpt.StorageError):
                ckpt.save(2, state(2))
            recorder.broken = set()
        assert len(s3.list_multipart_uploads(Bucket="ckpt")["Uploads"]) == 1
        recorder.calls.pop()  # that call was not the library's

        with checkpointer() as ckpt:
            resumed = state(0)
            assert ckpt.restore(resumed).step == 1
            assert torch.equal(resumed["weights"], state(1)["weights"])
            ckpt.save(3, state(3))
        recorder.assert_needs_exactly(policies["trainer"])

        for location, location_options in ((uri, options), (backup, backup_options)):
            checkpoints = cloudckpt.checkpoints(location, storage_options=location_options)
            assert [checkpoint.step for checkpoint in checkpoints] == [3]
            loaded = cloudckpt.load(location, storage_options=location_options)
            assert torch.equal(loaded["weights"], state(3)["weights"])
        recorder.assert_needs_exactly(policies["reader"])

    assert "Uploads" not in s3.list_multipart_uploads(Bucket="ckpt")


def test_the_evaluator_may_tag_and_score_and_change_nothing_else(outputs, policies, endpoint, monkeypatch):
    uri = f"{outputs['uri']}/scored"
    store_options = {
        "backup": f"{outputs['backup_uri']}/scored",
        "storage_options": outputs["storage_options"] | {"endpoint_url": endpoint},
        "backup_storage_options": outputs["backup_storage_options"] | {"endpoint_url": endpoint},
    }
    with cloudckpt.Checkpointer(uri, **store_options) as ckpt:
        ckpt.save(1, {"weights": torch.ones(3)})
        ckpt.save(2, {"weights": torch.ones(3)}, final=True)

    recorder = Recorder(monkeypatch)
    for checkpoint in cloudckpt.watch(uri, **store_options):
        cloudckpt.tag(uri, checkpoint.id, "scoring", move=True, **store_options)
        score = cloudckpt.load(uri, "tag:scoring", **store_options)["weights"].sum()
        cloudckpt.annotate(uri, checkpoint.id, metrics={"score": score}, **store_options)
    cloudckpt.untag(uri, "scoring", **store_options)
    recorder.assert_needs_exactly(policies["evaluator"])
    for prefix in ("log", "manifests", "data"):
        assert not policies["evaluator"].allows("s3:PutObject", f"ckpt/runs/scored/{prefix}/1")


def test_the_trainer_cannot_delete_a_log_or_leave_its_prefix(policies):
    for bucket in ("ckpt", "ckpt-backup"):
        for run in (f"{bucket}/runs", f"{bucket}/runs/a/b"):
            assert policies["trainer"].allows("s3:DeleteObject", f"{run}/data/1")
            assert not policies["trainer"].allows("s3:DeleteObject", f"{run}/log/1.json")
            assert policies["operator"].allows("s3:DeleteObject", f"{run}/log/1.json")
        assert not any(
            policies["trainer"].allows(action, f"{bucket}/runs-2/x") for action in ACTIONS.values()
        )


def test_the_instance_profile_has_the_trainer_policy(outputs, aws):
    iam = aws("iam")
    profile = iam.get_instance_profile(InstanceProfileName=outputs["instance_profile_name"])
    (role,) = profile["InstanceProfile"]["Roles"]
    (policy,) = iam.list_attached_role_policies(RoleName=role["RoleName"])["AttachedPolicies"]
    assert policy["PolicyArn"] == outputs["policy_arns"]["trainer"]


def test_an_ended_job_stays_ended_until_it_is_changed(terraform_copy, on_moto, aws):
    example, ec2, scaling = terraform_copy / "examples/aws-spot", aws("ec2"), aws("autoscaling")
    variables = {
        "region": PROVIDER["region"],
        "bucket": "example",
        "ami": ec2.describe_images()["Images"][0]["ImageId"],
        "subnet_ids": [ec2.describe_subnets()["Subnets"][0]["SubnetId"]],
        "command": "train",
        "max_hours": 48,
    }
    (example / "moto_override.tf.json").write_text(json.dumps({"provider": {"aws": PROVIDER}}))
    (example / "terraform.tfvars.json").write_text(json.dumps(variables))

    def machines_after_apply(*changes):
        # The targets leave out the lifecycle rules, for which the provider waits a minute.
        targets = ["-target=aws_autoscaling_schedule.deadline", "-target=aws_iam_role_policy.release"]
        on_moto(example, "apply", "-auto-approve", *changes, *targets)
        (deadline,) = scaling.describe_scheduled_actions(AutoScalingGroupName="training")[
            "ScheduledUpdateGroupActions"
        ]
        assert deadline["DesiredCapacity"] == 0
        (group,) = scaling.describe_auto_scaling_groups()["AutoScalingGroups"]
        return group["DesiredCapacity"]

    assert machines_after_apply() == 1
    scaling.set_desired_capacity(AutoScalingGroupName="training", DesiredCapacity=0)
    assert machines_after_apply() == 0
    # Only planned: moto cannot launch a template's second version.
    assert "aws_autoscaling_group.this will be replaced" in on_moto(example, "plan", "-var=command=other")
    assert machines_after_apply("-var=max_hours=72") == 1
