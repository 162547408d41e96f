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
}

variables {
  bucket = "ckpt"
}

run "defaults" {

  assert {
    condition     = output.uri == "s3://ckpt/runs" && output.backup_uri == null && length(aws_s3_bucket.this) == 1
    error_message = "There must be one bucket and its URI."
  }

  assert {
    condition     = !aws_s3_bucket.this["primary"].force_destroy
    error_message = "A destroy must not take checkpoints with it."
  }

  assert {
    condition     = length(aws_s3_bucket_versioning.this) == 0
    error_message = "Pruned checkpoints must not be billed unless asked."
  }

  assert {
    condition     = one(aws_s3_bucket_server_side_encryption_configuration.this["primary"].rule).apply_server_side_encryption_by_default[0].sse_algorithm == "AES256"
    error_message = "The bucket must be encrypted."
  }

  assert {
    condition     = flatten(jsondecode(aws_iam_policy.this["reader"].policy).Statement[*].Action) == ["s3:ListBucket", "s3:GetObject"]
    error_message = "A reader may only list and get."
  }

  assert {
    condition = jsondecode(aws_iam_policy.this["trainer"].policy).Statement[2] == {
      Sid      = "KeepTheLog"
      Effect   = "Deny"
      Action   = ["s3:DeleteObject"]
      Resource = ["arn:aws:s3:::ckpt/runs/log/*", "arn:aws:s3:::ckpt/runs/*/log/*"]
    }
    error_message = "A trainer must not delete from the log of any run."
  }

  assert {
    condition = toset(flatten(jsondecode(aws_iam_policy.this["operator"].policy).Statement[*].Action)) == setunion(
      flatten(jsondecode(aws_iam_policy.this["trainer"].policy).Statement[*].Action),
      ["s3:GetLifecycleConfiguration", "s3:GetBucketVersioning", "s3:GetBucketObjectLockConfiguration"],
    )
    error_message = "An operator may do what a trainer does, and read three settings."
  }

  assert {
    condition     = !contains(jsondecode(aws_iam_policy.this["operator"].policy).Statement[*].Effect, "Deny")
    error_message = "An operator must be able to delete a whole run."
  }
}

run "backup_kms_and_versioning" {
  variables {
    prefix             = "team/runs"
    backup_region      = "eu-west-1"
    kms_key_arn        = "arn:aws:kms:us-east-1:123456789012:key/a"
    backup_kms_key_arn = "arn:aws:kms:eu-west-1:123456789012:key/b"
    keep_deleted_days  = 5
  }

  assert {
    condition     = output.backup_uri == "s3://ckpt-backup/team/runs" && aws_s3_bucket.this["backup"].region == "eu-west-1"
    error_message = "The backup must be in its own region."
  }

  assert {
    condition = alltrue([
      for block in [for key in ["primary", "backup"] : aws_s3_bucket_public_access_block.this[key]] :
      block.block_public_acls && block.block_public_policy && block.ignore_public_acls && block.restrict_public_buckets
    ])
    error_message = "Both buckets must be private."
  }

  assert {
    condition = alltrue([
      for key, name in { primary = "ckpt", backup = "ckpt-backup" } :
      one(jsondecode(aws_s3_bucket_policy.tls_only[key].policy).Statement) == {
        Sid       = "TlsOnly"
        Effect    = "Deny"
        Principal = "*"
        Action    = "s3:*"
        Resource  = ["arn:aws:s3:::${name}", "arn:aws:s3:::${name}/*"]
        Condition = { Bool = { "aws:SecureTransport" = "false" } }
      }
    ])
    error_message = "Both buckets must refuse plain HTTP."
  }

  assert {
    condition = {
      for key, config in aws_s3_bucket_server_side_encryption_configuration.this :
      key => one(config.rule).apply_server_side_encryption_by_default[0].kms_master_key_id
    } == { primary = var.kms_key_arn, backup = var.backup_kms_key_arn }
    error_message = "Each bucket must use its own key."
  }

  assert {
    condition = [
      for statement in jsondecode(aws_iam_policy.this["trainer"].policy).Statement : statement.Resource[0]
      if statement.Action == ["kms:Decrypt", "kms:GenerateDataKey"]
    ] == [var.backup_kms_key_arn, var.kms_key_arn]
    error_message = "A trainer needs both keys."
  }

  assert {
    condition = alltrue([
      for policy in aws_iam_policy.this :
      jsondecode(policy.policy).Statement[1].Resource == ["arn:aws:s3:::ckpt-backup/team/runs/*", "arn:aws:s3:::ckpt/team/runs/*"]
    ])
    error_message = "Object access must end at the prefix."
  }

  assert {
    condition = alltrue([
      for key in ["primary", "backup"] :
      aws_s3_bucket_versioning.this[key].versioning_configuration[0].status == "Enabled" &&
      aws_s3_bucket_lifecycle_configuration.this[key].rule[0].abort_incomplete_multipart_upload[0].days_after_initiation == 1 &&
      aws_s3_bucket_lifecycle_configuration.this[key].rule[1].noncurrent_version_expiration[0].noncurrent_days == 5
    ])
    error_message = "Unfinished uploads and old versions must expire."
  }

  assert {
    condition = alltrue([
      for expiry in flatten(values(aws_s3_bucket_lifecycle_configuration.this)[*].rule[*].expiration) :
      coalesce(expiry.days, 0) == 0 && expiry.date == null
    ])
    error_message = "No rule may expire a live object."
  }
}

run "refuses_a_uri_as_bucket" {
  command = plan

  variables {
    bucket = "s3://ckpt"
  }

  expect_failures = [var.bucket]
}

run "refuses_a_wildcard_prefix" {
  command = plan

  variables {
    prefix = "runs/*"
  }

  expect_failures = [var.prefix]
}

run "refuses_a_trailing_slash" {
  command = plan

  variables {
    prefix = "runs/"
  }

  expect_failures = [var.prefix]
}

run "refuses_a_backup_in_the_same_region" {
  command = plan

  variables {
    backup_region = "us-east-1"
  }

  expect_failures = [var.backup_region]
}

run "refuses_a_key_of_another_region" {
  command = plan

  variables {
    kms_key_arn = "arn:aws:kms:eu-west-1:123456789012:key/a"
  }

  expect_failures = [var.kms_key_arn]
}

run "refuses_a_backup_without_its_key" {
  command = plan

  variables {
    backup_region = "eu-west-1"
    kms_key_arn   = "arn:aws:kms:us-east-1:123456789012:key/a"
  }

  expect_failures = [var.backup_kms_key_arn]
}

run "refuses_part_of_a_day" {
  command = plan

  variables {
    keep_deleted_days = 0.5
  }

  expect_failures = [var.keep_deleted_days]
}
