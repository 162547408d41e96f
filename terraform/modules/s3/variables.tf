variable "bucket" {
  description = "Name of the bucket to create. IAM names and the backup bucket's name begin with it."
  type        = string

  validation {
    condition     = can(regex("^[a-z0-9][a-z0-9-]{1,54}[a-z0-9]$", var.bucket))
    error_message = "bucket must be 3 to 56 lower-case letters, digits and inner hyphens."
  }
}

variable "prefix" {
  description = "The key prefix that the policies cover: one run, or the parent of many."
  type        = string
  default     = "runs"
  nullable    = false

  validation {
    condition     = alltrue([for segment in split("/", var.prefix) : can(regex("^\\w[\\w.-]*$", segment)) && segment != "log"])
    error_message = "prefix must be a path such as team/runs: letters, digits, '_', '.' and '-', no slash at either end, no segment named log."
  }
}

variable "backup_region" {
  description = "Region of a second bucket, <bucket>-backup, for cloudckpt's backup. Null creates none."
  type        = string
  default     = null

  validation {
    condition     = var.backup_region != data.aws_region.current.region
    error_message = "backup_region must differ from the provider's region, or one outage takes both buckets."
  }
}

variable "kms_key_arn" {
  description = "KMS key that encrypts the bucket, in its region. Null uses keys that S3 manages."
  type        = string
  default     = null

  validation {
    condition     = var.kms_key_arn == null || can(regex("^arn:[a-z-]+:kms:${data.aws_region.current.region}:\\d{12}:key/[\\w-]+$", var.kms_key_arn))
    error_message = "kms_key_arn must be the ARN of a key (not an alias) in the provider's region."
  }
}

variable "backup_kms_key_arn" {
  description = "KMS key that encrypts the backup bucket, in backup_region."
  type        = string
  default     = null

  validation {
    condition     = var.backup_kms_key_arn == null || can(regex("^arn:[a-z-]+:kms:${var.backup_region}:\\d{12}:key/[\\w-]+$", var.backup_kms_key_arn))
    error_message = "backup_kms_key_arn must be the ARN of a key (not an alias) in backup_region."
  }

  validation {
    condition     = var.kms_key_arn == null || var.backup_region == null || var.backup_kms_key_arn != null
    error_message = "With kms_key_arn and backup_region, set backup_kms_key_arn too: the backup holds the same data."
  }
}

variable "keep_deleted_days" {
  description = "Turns versioning on and keeps deleted objects, billed, for this many days. 0 frees them at once."
  type        = number
  default     = 0
  nullable    = false

  validation {
    condition     = var.keep_deleted_days >= 0 && floor(var.keep_deleted_days) == var.keep_deleted_days
    error_message = "keep_deleted_days must be a whole number, 0 or more."
  }
}

variable "force_destroy" {
  description = "Lets terraform destroy delete buckets that still hold checkpoints."
  type        = bool
  default     = false
  nullable    = false
}

variable "tags" {
  description = "Tags for the buckets and the IAM resources."
  type        = map(string)
  default     = {}
  nullable    = false
}
