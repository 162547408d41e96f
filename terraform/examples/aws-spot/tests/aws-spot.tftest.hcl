mock_provider "aws" {
  mock_data "aws_region" {
    defaults = { region = "us-east-1" }
  }

  mock_data "aws_partition" {
    defaults = { partition = "aws" }
  }

  mock_resource "aws_iam_policy" {
    defaults = { arn = "arn:aws:iam::123456789012:policy/mock" }
  }

  mock_resource "aws_launch_template" {
    defaults = { id = "lt-0123456789abcdef0", latest_version = 1 }
  }
}

variables {
  region     = "us-east-1"
  bucket     = "ckpt"
  ami        = "ami-0123456789abcdef0"
  subnet_ids = ["subnet-a", "subnet-b"]
  max_hours  = 48

  # terraform/tests/test_job.py runs the start-up script that these make.
  command             = "cd . && bash \"$HOME/train\"; exit $?"
  driver_wait_minutes = 1
  environment         = { NOTE = "it's $HOME `id`" }
}

run "launch" {

  assert {
    condition     = output.uri == "s3://ckpt/training"
    error_message = "The job must have its own prefix."
  }

  assert {
    condition     = aws_autoscaling_group.this.min_size == 0 && aws_autoscaling_group.this.desired_capacity == 1 && aws_autoscaling_group.this.max_size == 1 && !aws_autoscaling_group.this.capacity_rebalance
    error_message = "The group must have one machine, never two, and be able to have none."
  }

  assert {
    condition     = aws_autoscaling_group.this.mixed_instances_policy[0].instances_distribution[0].on_demand_percentage_above_base_capacity == 0
    error_message = "The machine must be a spot instance."
  }

  assert {
    condition     = aws_launch_template.this.metadata_options[0].http_tokens == "required"
    error_message = "IMDSv2 must be required."
  }

  assert {
    condition     = aws_launch_template.this.iam_instance_profile[0].name == "ckpt-trainer"
    error_message = "The machine must be a trainer."
  }

  assert {
    condition = one(jsondecode(aws_iam_role_policy.release.policy).Statement) == {
      Effect   = "Allow"
      Action   = "autoscaling:SetDesiredCapacity"
      Resource = aws_autoscaling_group.this.arn
    }
    error_message = "The machine may resize its own group and no other."
  }

  assert {
    condition     = aws_autoscaling_schedule.deadline.desired_capacity == 0 && aws_autoscaling_schedule.deadline.recurrence == formatdate("m h D M *", timeadd(terraform_data.launch.output, "48h"))
    error_message = "The group must be emptied at the deadline."
  }
}

run "refuses_more_user_data_than_ec2_takes" {
  command = plan

  variables {
    command = format("%016384d", 0)
  }

  expect_failures = [aws_launch_template.this]
}
