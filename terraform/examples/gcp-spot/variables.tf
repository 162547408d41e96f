variable "name" {
  description = "Name of the job, its group and its prefix in the bucket."
  type        = string
  default     = "training"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{1,19}[a-z0-9]$", var.name))
    error_message = "name must be 3 to 21 lower-case letters, digits and inner hyphens, starting with a letter."
  }
}

variable "project" {
  description = "ID of the project."
  type        = string
}

variable "zone" {
  description = "Zone of the machine. The bucket is in its region."
  type        = string

  validation {
    condition     = can(regex("^[a-z]+-[a-z]+\\d+-[a-z]$", var.zone))
    error_message = "zone must be a zone such as us-central1-a, not a region."
  }
}

variable "backup_location" {
  description = "Location of a backup bucket. Null creates none."
  type        = string
  default     = null
}

variable "subnetwork" {
  description = "Subnetwork in the zone's region."
  type        = string
  default     = "default"
}

variable "public_ip" {
  description = "Gives the machine an external address. Without one the subnetwork needs Cloud NAT."
  type        = bool
  default     = true
}

variable "image" {
  description = "An image with systemd, the guest agent, curl and a GPU driver, such as ubuntu-os-accelerator-images/ubuntu-accelerator-2404-amd64-with-nvidia-580."
  type        = string

  validation {
    condition     = !(startswith(var.machine_type, "g2-") && strcontains(var.image, "deeplearning"))
    error_message = "Google does not support Deep Learning VM images on G2 machines. Use an image from the project ubuntu-os-accelerator-images, or another machine_type."
  }
}

variable "machine_type" {
  description = "Machine type. The G2, A2 and A3 types come with their GPUs."
  type        = string
  default     = "g2-standard-4"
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
