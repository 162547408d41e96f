output "uri" {
  description = "The training config's uri. Append /<run> to keep several runs under it."
  value       = "s3://${aws_s3_bucket.this["primary"].bucket}/${var.prefix}"

  # A job must not write before its key is in force.
  depends_on = [aws_s3_bucket_server_side_encryption_configuration.this]
}

output "backup_uri" {
  description = "The training config's backup, or null."
  value       = var.backup_region == null ? null : "s3://${aws_s3_bucket.this["backup"].bucket}/${var.prefix}"
}

output "storage_options" {
  description = "The training config's storage_options."
  value       = { region = local.buckets.primary.region }
}

output "backup_storage_options" {
  description = "The training config's backup_storage_options, or null."
  value       = var.backup_region == null ? null : { region = var.backup_region }
}

output "policy_arns" {
  description = "The trainer, reader, evaluator and operator policies, to attach to your own roles."
  value       = { for role, policy in aws_iam_policy.this : role => policy.arn }
}

output "role_name" {
  description = "An EC2 role that has the trainer policy."
  value       = aws_iam_role.trainer.name
}

output "instance_profile_name" {
  description = "The instance profile of that role."
  value       = aws_iam_instance_profile.trainer.name
}
