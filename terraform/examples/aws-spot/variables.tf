variable "name" {
  description = "Name of the job, its group and its prefix in the bucket."
  type        = string
  default     = "training"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{1,40}[a-z0-9]$", var.name))
    error_message = "name must be 3 to 42 lower-case letters, digits and inner hyphens, starting with a letter."
  }
}

variable "region" {
  description = "Region of the machine and the bucket."
  type        = string
}

variable "backup_region" {
  description = "Region of a backup bucket. Null creates none."
  type        = string
  default     = null
}

variable "subnet_ids" {
  description = "Subnets of one VPC that reach the internet. More zones give more spot capacity."
  type        = list(string)

  validation {
    condition     = length(var.subnet_ids) > 0
    error_message = "Give at least one subnet."
  }
}

variable "ami" {
  description = "ID of an image with systemd, cloud-init and the AWS CLI, such as a Deep Learning AMI."
  type        = string
}

variable "instance_types" {
  description = "Instance types that the job can run on. More types give more spot capacity."
  type        = list(string)
  default     = ["g5.xlarge", "g6.xlarge"]

  validation {
    condition     = length(var.instance_types) > 0
    error_message = "Give at least one instance type."
  }
}

variable "bucket" {
  description = "Name of the checkpoint bucket to create."
  type        = string
}

variable "command" {
  description = "Bash script that sets up and runs the training, as root, in an empty directory, on every machine."
  type        = string
}

variable "environment" {
  description = "More environment for the command. It is readable in the machine's metadata: no secrets."
  type        = map(string)
  default     = {}
}

variable "max_hours" {
  description = "Hours after the launch at which the cloud ends the job, whatever the machine is doing."
  type        = number
}

variable "max_attempts" {
  description = "How often one machine starts a failing command before the job is given up."
  type        = number
  default     = 3
}

variable "driver_wait_minutes" {
  description = "How long a machine with an NVIDIA GPU waits for its driver before the job is given up. Use 0 if the command installs the driver."
  type        = number
  default     = 20
}

variable "disk_gb" {
  description = "Size of the boot disk, which is lost with the machine."
  type        = number
  default     = 200
}
