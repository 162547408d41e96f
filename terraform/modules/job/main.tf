# What the spot examples share: the script that installs the job as a service, and its deadline.

terraform {
  required_version = ">= 1.11"
}

locals {
  deadline = timeadd(var.launched_at, "${var.max_hours}h")

  # Longer than either cloud waits for a shutdown, so the cloud sets the limit. torchrun's own is 30 s.
  stop_seconds = 120

  exports = [
    for name, value in merge({ PYTHONUNBUFFERED = "1", TORCH_ELASTIC_SHUTDOWN_TIMEOUT = local.stop_seconds }, var.environment) :
    "export ${name}='${replace(value, "'", "'\\''")}'" if value != null
  ]

  files = {
    "/opt/cloudckpt/supervise" = file("${path.module}/supervise.sh")
    "/opt/cloudckpt/command"   = join("\n", concat(["set -eo pipefail"], local.exports, [var.command, ""]))
    "/opt/cloudckpt/keep-log"  = "set -eo pipefail\n${var.keep_log}\n"
    "/opt/cloudckpt/release"   = "set -eo pipefail\n${var.release}\n"
    "/etc/systemd/system/cloudckpt-job.service" = templatefile("${path.module}/job.service.tftpl", {
      max_attempts        = var.max_attempts
      driver_wait_minutes = var.driver_wait_minutes
      stop_seconds        = local.stop_seconds
    })
  }
}

output "startup_script" {
  description = "The machine's start-up script."
  value = templatefile("${path.module}/startup.sh.tftpl", {
    # A checkout or a tfvars file made on Windows has CRLF, which bash does not take.
    files = { for path, text in local.files : path => base64encode(replace(text, "\r\n", "\n")) }
  })
}

output "deadline" {
  description = "The deadline, in UTC."
  value       = local.deadline
}

output "deadline_cron" {
  description = "The deadline as a cron line, in UTC."
  value       = formatdate("m h D M *", local.deadline)

  # An apply could otherwise start a machine that nothing ends for a year.
  precondition {
    condition     = timecmp(local.deadline, plantimestamp()) > 0
    error_message = "The job's deadline has passed. To launch it again, apply with -replace=terraform_data.launch."
  }
}
