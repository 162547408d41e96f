variable "command" {
  description = "Bash script that sets up and runs the training."
  type        = string

  validation {
    condition     = trimspace(var.command) != ""
    error_message = "command is empty. Give the script that starts the training."
  }
}

variable "environment" {
  description = "Environment of the command. Null values are left out."
  type        = map(string)

  validation {
    condition     = alltrue([for name in keys(var.environment) : can(regex("^[A-Za-z_]\\w*$", name))])
    error_message = "Names in environment must be letters, digits and '_', and not start with a digit."
  }
}

variable "max_attempts" {
  description = "How often one machine starts the command before it gives up."
  type        = number

  validation {
    condition     = contains(range(1, 101), var.max_attempts)
    error_message = "max_attempts must be a whole number from 1 to 100."
  }
}

variable "driver_wait_minutes" {
  description = "How long a machine with an NVIDIA GPU waits for its driver before the job is given up. Use 0 if the command installs the driver."
  type        = number

  validation {
    condition     = contains(range(0, 241), var.driver_wait_minutes)
    error_message = "driver_wait_minutes must be a whole number from 0 to 240."
  }
}

variable "max_hours" {
  description = "Hours from the launch to the deadline."
  type        = number

  # The deadline is a cron line, which has no year.
  validation {
    condition     = var.max_hours >= 1 && var.max_hours <= 8000
    error_message = "max_hours must be from 1 to 8000."
  }
}

variable "launched_at" {
  description = "When the job was launched, in RFC 3339 and UTC."
  type        = string
}

variable "keep_log" {
  description = "Bash command that stores the file $1 somewhere that outlives the machine."
  type        = string
}

variable "release" {
  description = "Bash command that shrinks the machine's group to nothing. It is repeated until the machine stops."
  type        = string
}
