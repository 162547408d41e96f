locals {
  bucket_arns     = [for bucket in local.buckets : bucket.arn]
  object_arns     = [for arn in local.bucket_arns : "${arn}/${var.prefix}/*"]
  log_arns        = flatten([for arn in local.bucket_arns : ["${arn}/${var.prefix}/log/*", "${arn}/${var.prefix}/*/log/*"]])
  annotation_arns = flatten([for arn in local.bucket_arns : ["${arn}/${var.prefix}/marks/*", "${arn}/${var.prefix}/*/marks/*"]])

  # Listing has no s3:prefix condition. S3 reports a missing key as 404 only to those who may list the
  # bucket, and a run finds the end of its log by that 404.
  reader = {
    bucket  = ["s3:ListBucket"]
    objects = ["s3:GetObject"]
    kms     = ["kms:Decrypt"]
  }
  evaluator = merge(local.reader, { kms = concat(local.reader.kms, ["kms:GenerateDataKey"]) })
  trainer = {
    bucket  = concat(local.reader.bucket, ["s3:ListBucketMultipartUploads"])
    objects = concat(local.reader.objects, ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"])
    kms     = concat(local.reader.kms, ["kms:GenerateDataKey"])
  }
  operator = merge(local.trainer, {
    bucket = concat(local.trainer.bucket, ["s3:GetLifecycleConfiguration", "s3:GetBucketVersioning", "s3:GetBucketObjectLockConfiguration"])
  })

  policies = {
    for role, actions in { reader = local.reader, evaluator = local.evaluator, trainer = local.trainer, operator = local.operator } :
    role => jsonencode({
      Version = "2012-10-17"
      Statement = concat(
        [
          { Sid = "Bucket", Effect = "Allow", Action = actions.bucket, Resource = local.bucket_arns },
          { Sid = "Objects", Effect = "Allow", Action = actions.objects, Resource = local.object_arns },
        ],
        # A deleted log record would let a replaced writer commit again.
        role == "trainer" ? [
          { Sid = "KeepTheLog", Effect = "Deny", Action = ["s3:DeleteObject"], Resource = local.log_arns },
        ] : [],
        # Tags and late metrics are only ever created, so it needs no right to delete.
        role == "evaluator" ? [
          { Sid = "Marks", Effect = "Allow", Action = ["s3:PutObject"], Resource = local.annotation_arns },
        ] : [],
        [
          for key, bucket in local.buckets : {
            Sid       = "${title(key)}Key"
            Effect    = "Allow"
            Action    = actions.kms
            Resource  = [bucket.kms_key]
            Condition = { StringLike = { "kms:ViaService" = "s3.${bucket.region}.*" } }
          } if bucket.kms_key != null
        ],
      )
    })
  }
}

resource "aws_iam_policy" "this" {
  for_each = local.policies

  name        = "${var.bucket}-${each.key}"
  description = "cloudckpt ${each.key}"
  policy      = each.value
  tags        = var.tags
}

resource "aws_iam_role" "trainer" {
  name = "${var.bucket}-trainer"
  tags = var.tags
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy_attachment" "trainer" {
  role       = aws_iam_role.trainer.name
  policy_arn = aws_iam_policy.this["trainer"].arn
}

resource "aws_iam_instance_profile" "trainer" {
  name = aws_iam_role.trainer.name
  role = aws_iam_role_policy_attachment.trainer.role
  tags = var.tags
}
