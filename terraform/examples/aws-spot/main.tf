provider "aws" {
  region = var.region
}

module "checkpoints" {
  source = "../../modules/s3"

  bucket        = var.bucket
  prefix        = var.name
  backup_region = var.backup_region
}

module "job" {
  source = "../../modules/job"

  command             = var.command
  max_attempts        = var.max_attempts
  driver_wait_minutes = var.driver_wait_minutes
  max_hours           = var.max_hours
  launched_at         = terraform_data.launch.output
  environment = merge(var.environment, {
    AWS_DEFAULT_REGION = var.region
    CLOUDCKPT_URI      = module.checkpoints.uri
    CLOUDCKPT_BACKUP   = module.checkpoints.backup_uri
  })
  keep_log = "aws s3 cp --region ${var.region} \"$1\" ${module.checkpoints.uri}/job-logs/"
  release  = "aws autoscaling set-desired-capacity --region ${var.region} --auto-scaling-group-name ${var.name} --desired-capacity 0"
}

data "aws_subnet" "first" {
  id = var.subnet_ids[0]
}

data "aws_ami" "this" {
  include_deprecated = true

  filter {
    name   = "image-id"
    values = [var.ami]
  }
}

resource "aws_security_group" "this" {
  name        = var.name
  description = "Outbound only"
  vpc_id      = data.aws_subnet.first.vpc_id

  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = ["0.0.0.0/0"]
  }
}

resource "aws_launch_template" "this" {
  name                   = var.name
  image_id               = var.ami
  vpc_security_group_ids = [aws_security_group.this.id]
  user_data              = base64encode(module.job.startup_script)

  iam_instance_profile {
    name = module.checkpoints.instance_profile_name
  }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 2 # a container is one hop further from credentials and the preemption signal
  }

  block_device_mappings {
    device_name = data.aws_ami.this.root_device_name

    ebs {
      volume_size           = var.disk_gb
      volume_type           = "gp3"
      encrypted             = true
      delete_on_termination = true
    }
  }

  lifecycle {
    precondition {
      condition     = length(module.job.startup_script) <= 16384
      error_message = "command and environment exceed EC2's 16 KB of user data. Have the command fetch a script."
    }
  }
}

# Replacing this launches the job again, with a new deadline.
resource "terraform_data" "launch" {
  input            = timestamp()
  triggers_replace = [aws_launch_template.this.id, aws_launch_template.this.latest_version, var.max_hours]

  lifecycle {
    ignore_changes = [input]
  }
}

resource "aws_autoscaling_group" "this" {
  name                = var.name
  vpc_zone_identifier = var.subnet_ids
  min_size            = 0
  max_size            = 1
  desired_capacity    = 1

  # Rebalancing starts a second machine while the first still runs, and the two would fence each other.
  capacity_rebalance  = false
  suspended_processes = ["AZRebalance"]

  # A wait for spot capacity that timed out would leave a group without its deadline.
  wait_for_capacity_timeout = "0"

  mixed_instances_policy {
    instances_distribution {
      on_demand_base_capacity                  = 0
      on_demand_percentage_above_base_capacity = 0
      spot_allocation_strategy                 = "price-capacity-optimized"
    }

    launch_template {
      launch_template_specification {
        launch_template_id = aws_launch_template.this.id
        version            = aws_launch_template.this.latest_version
      }

      dynamic "override" {
        for_each = var.instance_types

        content {
          instance_type = override.value
        }
      }
    }
  }

  tag {
    key                 = "Name"
    value               = var.name
    propagate_at_launch = true
  }

  lifecycle {
    ignore_changes       = [desired_capacity] # a later apply must not restart a job that has ended
    replace_triggered_by = [terraform_data.launch]
  }
}

resource "aws_iam_role_policy" "release" {
  name = "release"
  role = module.checkpoints.role_name
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "autoscaling:SetDesiredCapacity", Resource = aws_autoscaling_group.this.arn }]
  })
}

# Ends what the machine cannot: a hung job, or an image that never starts the service.
resource "aws_autoscaling_schedule" "deadline" {
  scheduled_action_name  = "deadline"
  autoscaling_group_name = aws_autoscaling_group.this.name
  recurrence             = module.job.deadline_cron # AWS deletes a one-off action, which would break the next apply
  min_size               = 0
  max_size               = 1
  desired_capacity       = 0

  lifecycle {
    replace_triggered_by = [aws_autoscaling_group.this.arn] # it is deleted with its group
  }
}
