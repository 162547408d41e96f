resource "google_service_account" "trainer" {
  account_id   = var.service_account_id
  display_name = "cloudckpt trainer"
}

locals {
  # Listing is a permission on the bucket, so no condition on object names can narrow it.
  list = { role = "roles/storage.legacyBucketReader", scope = "bucket" }
  read = { role = "roles/storage.objectViewer", scope = "prefix" }

  # A deleted or overwritten log record would let a replaced writer commit again.
  grants = {
    reader    = [local.list, local.read]
    evaluator = [local.list, local.read, { role = "roles/storage.objectCreator", scope = "marks" }]
    operator  = [local.list, { role = "roles/storage.objectUser", scope = "prefix" }]
    trainer = [
      local.list,
      local.read,
      { role = "roles/storage.objectCreator", scope = "prefix" },
      { role = "roles/storage.objectUser", scope = "prefix-except-log" },
    ]
  }

  # The account's address is unknown until it exists, so it has a fixed key.
  members = {
    for kind, members in var.members : kind => merge(
      { for member in members : member => member },
      kind == "trainer" ? { trainer = google_service_account.trainer.member } : {},
    )
  }

  # Keyed so that a member of two kinds gets a shared binding once.
  bindings = merge(flatten([
    for kind, grants in local.grants : [
      for grant in grants : [
        for bucket, _ in local.buckets : {
          for key, member in local.members[kind] :
          "${bucket} ${key} ${grant.role} ${grant.scope}" => merge(grant, { bucket = bucket, member = member })
        }
      ]
    ]
  ])...)
}

resource "google_storage_bucket_iam_member" "this" {
  for_each = local.bindings

  bucket = google_storage_bucket.this[each.value.bucket].name
  role   = each.value.role
  member = each.value.member

  dynamic "condition" {
    for_each = each.value.scope == "bucket" ? [] : [each.value.scope]

    content {
      title = "cloudckpt-${condition.value}"
      expression = join(" && ", concat(
        ["resource.name.startsWith('projects/_/buckets/${local.buckets[each.value.bucket].name}/objects/${var.prefix}/')"],
        condition.value == "prefix-except-log" ? ["resource.name.extract('/log/{record}') == ''"] : [],
        condition.value == "marks" ? ["resource.name.extract('/marks/{mark}') != ''"] : [],
      ))
    }
  }
}
