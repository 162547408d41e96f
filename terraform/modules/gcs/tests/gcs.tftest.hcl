mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = {
      email  = "trainer@example.iam.gserviceaccount.com"
      member = "serviceAccount:trainer@example.iam.gserviceaccount.com"
    }
  }

  mock_data "google_storage_project_service_account" {
    defaults = { member = "serviceAccount:storage@example.iam.gserviceaccount.com" }
  }
}

variables {
  bucket   = "ckpt"
  location = "us-central1"
}

run "defaults" {

  assert {
    condition     = output.uri == "gs://ckpt/runs" && output.backup_uri == null && length(google_storage_bucket.this) == 1
    error_message = "There must be one bucket and its URI."
  }

  assert {
    condition     = !google_storage_bucket.this["primary"].force_destroy
    error_message = "A destroy must not take checkpoints with it."
  }

  assert {
    condition     = google_storage_bucket.this["primary"].soft_delete_policy[0].retention_duration_seconds == 0
    error_message = "Pruned checkpoints must not be billed unless asked."
  }

  assert {
    condition = { for binding in google_storage_bucket_iam_member.this : binding.role => one(binding.condition[*].expression) } == {
      "roles/storage.legacyBucketReader" = tostring(null)
      "roles/storage.objectViewer"       = "resource.name.startsWith('projects/_/buckets/ckpt/objects/runs/')"
      "roles/storage.objectCreator"      = "resource.name.startsWith('projects/_/buckets/ckpt/objects/runs/')"
      "roles/storage.objectUser"         = "resource.name.startsWith('projects/_/buckets/ckpt/objects/runs/') && resource.name.extract('/log/{record}') == ''"
    }
    error_message = "A trainer lists, reads and creates under the prefix, and deletes only outside log/."
  }
}

run "backup_kms_and_members" {
  state_key = "full"

  variables {
    backup_location   = "EUROPE-WEST4"
    keep_deleted_days = 7
    members           = { reader = ["group:eval@example.com"], operator = ["group:ops@example.com"] }
    kms_key_names = {
      primary = "projects/p/locations/us-central1/keyRings/r/cryptoKeys/a"
      backup  = "projects/p/locations/europe-west4/keyRings/r/cryptoKeys/b"
    }
  }

  assert {
    condition     = output.backup_uri == "gs://ckpt-backup/runs" && google_storage_bucket.this["backup"].location == "EUROPE-WEST4"
    error_message = "The backup must be in its own location."
  }

  assert {
    condition     = alltrue([for bucket in google_storage_bucket.this : bucket.uniform_bucket_level_access && bucket.public_access_prevention == "enforced"])
    error_message = "Both buckets must be private."
  }

  assert {
    condition     = alltrue([for bucket in google_storage_bucket.this : bucket.soft_delete_policy[0].retention_duration_seconds == 604800])
    error_message = "Soft delete must last keep_deleted_days."
  }

  assert {
    condition     = alltrue([for bucket in google_storage_bucket.this : one(one(bucket.lifecycle_rule).action).type == "AbortIncompleteMultipartUpload"])
    error_message = "The only rule must abort unfinished uploads."
  }

  assert {
    condition = alltrue([
      for key, name in var.kms_key_names :
      google_storage_bucket.this[key].encryption[0].default_kms_key_name == name && google_kms_crypto_key_iam_member.storage[key].crypto_key_id == name
    ])
    error_message = "Each bucket must use its own key, and be allowed to."
  }

  assert {
    condition = [
      for binding in google_storage_bucket_iam_member.this : binding.role
      if binding.member == "group:eval@example.com" && binding.bucket == "ckpt"
    ] == ["roles/storage.legacyBucketReader", "roles/storage.objectViewer"]
    error_message = "A reader may only list and get."
  }

  assert {
    condition     = google_storage_bucket_iam_member.this["backup group:ops@example.com roles/storage.objectUser prefix"].condition[0].expression == "resource.name.startsWith('projects/_/buckets/ckpt-backup/objects/runs/')"
    error_message = "An operator may change anything under the prefix, in the backup too."
  }
}

run "evaluator" {
  variables {
    members = { evaluator = ["group:score@example.com"] }
  }

  assert {
    condition = {
      for binding in google_storage_bucket_iam_member.this : binding.role => one(binding.condition[*].expression)
      if binding.member == "group:score@example.com"
      } == {
      "roles/storage.legacyBucketReader" = tostring(null)
      "roles/storage.objectViewer"       = "resource.name.startsWith('projects/_/buckets/ckpt/objects/runs/')"
      "roles/storage.objectCreator"      = "resource.name.startsWith('projects/_/buckets/ckpt/objects/runs/') && resource.name.extract('/marks/{mark}') != ''"
    }
    error_message = "An evaluator reads, and creates only tags and late metrics."
  }
}

run "refuses_an_evaluator_of_a_prefix_inside_marks" {
  command = plan

  variables {
    prefix  = "team/marks"
    members = { evaluator = ["group:score@example.com"] }
  }

  expect_failures = [var.members]
}

run "refuses_a_prefix_inside_log" {
  command = plan

  variables {
    prefix = "log/runs"
  }

  expect_failures = [var.prefix]
}

run "refuses_a_backup_in_the_same_location" {
  command = plan

  variables {
    backup_location = "US-CENTRAL1"
  }

  expect_failures = [var.backup_location]
}

run "refuses_a_soft_delete_that_gcs_lacks" {
  command = plan

  variables {
    keep_deleted_days = 3
  }

  expect_failures = [var.keep_deleted_days]
}

run "refuses_public_members" {
  command = plan

  variables {
    members = { reader = ["allUsers"] }
  }

  expect_failures = [var.members]
}

run "refuses_a_backup_without_its_key" {
  command = plan

  variables {
    backup_location = "europe-west4"
    kms_key_names   = { primary = "projects/p/locations/us-central1/keyRings/r/cryptoKeys/a" }
  }

  expect_failures = [var.kms_key_names]
}
