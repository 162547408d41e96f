variable "bucket" {
  description = "Name of the bucket to create, in the provider's project."
  type        = string

  validation {
    condition     = can(regex("^[a-z0-9][a-z0-9_-]{1,54}[a-z0-9]$", var.bucket))
    error_message = "bucket must be 3 to 56 lower-case letters, digits and inner hyphens or underscores."
  }
}

variable "location" {
  description = "Location of the bucket. Choose the region of the machines."
  type        = string
  nullable    = false
}

variable "prefix" {
  description = "The key prefix that the bindings cover: one run, or the parent of many."
  type        = string
  default     = "runs"
  nullable    = false

  validation {
    condition     = alltrue([for segment in split("/", var.prefix) : can(regex("^\\w[\\w.-]*$", segment)) && segment != "log"])
    error_message = "prefix must be a path such as team/runs: letters, digits, '_', '.' and '-', no slash at either end, no segment named log."
  }
}

variable "backup_location" {
  description = "Location of a second bucket, <bucket>-backup, for cloudckpt's backup. Null creates none."
  type        = string
  default     = null

  validation {
    condition     = try(lower(var.backup_location), null) != lower(var.location)
    error_message = "backup_location must differ from location, or one outage takes both buckets."
  }
}

variable "kms_key_names" {
  description = "Cloud KMS keys for the buckets, each in its bucket's location. Null uses keys that Google manages."
  type        = object({ primary = string, backup = optional(string) })
  default     = null

  validation {
    condition = var.kms_key_names == null ? true : alltrue([
      for key, location in { primary = var.location, backup = var.backup_location } :
      can(regex("^projects/[^/]+/locations/${lower(location)}/keyRings/[^/]+/cryptoKeys/[^/]+$", var.kms_key_names[key]))
      if location != null
    ])
    error_message = "kms_key_names needs, for each bucket, projects/P/locations/<its location>/keyRings/R/cryptoKeys/K."
  }
}

variable "keep_deleted_days" {
  description = "Soft delete: keeps deleted objects, billed, for 7 to 90 days. 0 frees them at once."
  type        = number
  default     = 0
  nullable    = false

  validation {
    condition     = contains(concat([0], range(7, 91)), var.keep_deleted_days)
    error_message = "keep_deleted_days must be 0, or a whole number from 7 to 90."
  }
}

variable "service_account_id" {
  description = "ID of the trainer's service account to create; unique in the project."
  type        = string
  default     = "cloudckpt-trainer"
  nullable    = false

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{4,28}[a-z0-9]$", var.service_account_id))
    error_message = "service_account_id must be 6 to 30 lower-case letters, digits and inner hyphens, starting with a letter."
  }
}

variable "members" {
  description = "Further trainers, readers, evaluators and operators, such as group:ml@example.com."
  type = object({
    trainer   = optional(set(string), [])
    reader    = optional(set(string), [])
    evaluator = optional(set(string), [])
    operator  = optional(set(string), [])
  })
  default  = {}
  nullable = false

  validation {
    condition = alltrue([
      for member in setunion(values(var.members)...) : can(regex("^(user|group|serviceAccount|principal|principalSet):.", member))
    ])
    error_message = "Each member must start with user:, group:, serviceAccount:, principal: or principalSet:."
  }

  validation {
    condition     = length(var.members.evaluator) == 0 || !contains(split("/", var.prefix), "marks")
    error_message = "An evaluator may write under any segment named marks, so prefix must have none."
  }
}

variable "force_destroy" {
  description = "Lets terraform destroy delete buckets that still hold checkpoints."
  type        = bool
  default     = false
  nullable    = false
}

variable "labels" {
  description = "Labels for the buckets."
  type        = map(string)
  default     = {}
  nullable    = false
}
