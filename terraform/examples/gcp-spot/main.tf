locals {
  region = regex("^(.*)-", var.zone)[0]

  # The plain call needs one permission; `gcloud compute ... resize` may read more than the group.
  release_url = "https://compute.googleapis.com/compute/v1/projects/${var.project}/zones/${var.zone}/instanceGroupManagers/${var.name}/resize?size=0"
  logs_url    = "${replace(module.checkpoints.uri, "gs://", "https://storage.googleapis.com/")}/job-logs"

  # Not every image has gcloud. The token goes through a pipe, so that it shows in no list of processes.
  call_google = join(" | ", [
    "curl -fsS -H 'Metadata-Flavor: Google' http://metadata.google.internal/computeMetadata/v1/instance/service-accounts/default/token",
    "sed -nE 's/.*\"access_token\": *\"([^\"]+)\".*/Authorization: Bearer \\1/p'",
    "curl -fsS -H @-",
  ])
}

provider "google" {
  project = var.project
  region  = local.region
}

module "checkpoints" {
  source = "../../modules/gcs"

  bucket             = var.bucket
  location           = local.region
  prefix             = var.name
  backup_location    = var.backup_location
  service_account_id = "${var.name}-trainer"
}

module "job" {
  source = "../../modules/job"

  command             = var.command
  max_attempts        = var.max_attempts
  driver_wait_minutes = var.driver_wait_minutes
  max_hours           = var.max_hours
  launched_at         = terraform_data.launch.output
  environment = merge(var.environment, {
    CLOUDCKPT_URI    = module.checkpoints.uri
    CLOUDCKPT_BACKUP = module.checkpoints.backup_uri
  })
  keep_log = "${local.call_google} -T \"$1\" \"${local.logs_url}/$${1##*/}\""
  release  = "${local.call_google} -d '' '${local.release_url}'"
}

resource "google_compute_instance_template" "this" {
  name         = var.name
  machine_type = var.machine_type
  metadata = {
    startup-script        = module.job.startup_script
    install-nvidia-driver = "True" # read by the Deep Learning VM images, on machines other than G2
  }

  # The group recreates a VM that preemption has stopped.
  scheduling {
    provisioning_model          = "SPOT"
    preemptible                 = true
    automatic_restart           = false
    on_host_maintenance         = "TERMINATE"
    instance_termination_action = "STOP"
  }

  disk {
    boot         = true
    auto_delete  = true
    source_image = var.image
    disk_type    = "pd-balanced"
    disk_size_gb = var.disk_gb
  }

  network_interface {
    subnetwork = var.subnetwork

    dynamic "access_config" {
      for_each = var.public_ip ? [1] : []

      content {}
    }
  }

  service_account {
    email  = module.checkpoints.service_account_email
    scopes = ["cloud-platform"]
  }
}

# Replacing this launches the job again, with a new deadline.
resource "terraform_data" "launch" {
  input            = timestamp()
  triggers_replace = [google_compute_instance_template.this.self_link_unique, var.zone, var.max_hours]

  lifecycle {
    ignore_changes = [input]
  }
}

resource "google_compute_instance_group_manager" "this" {
  name               = var.name
  base_instance_name = var.name
  zone               = var.zone
  target_size        = 1

  version {
    instance_template = google_compute_instance_template.this.self_link_unique
  }

  lifecycle {
    ignore_changes       = [target_size] # a later apply must not restart a job that has ended
    replace_triggered_by = [terraform_data.launch]
  }

  # No machine starts until both ways of ending it exist.
  depends_on = [google_project_iam_member.release, google_cloud_scheduler_job.deadline]
}

# Google holds a deleted role's id back for weeks, so each deployment takes a new one from this random id.
resource "terraform_data" "deployment" {}

resource "google_project_iam_custom_role" "release" {
  role_id     = "${replace(var.name, "-", "_")}_release_${substr(terraform_data.deployment.id, 0, 8)}"
  title       = "Resize managed instance groups"
  permissions = ["compute.instanceGroupManagers.update"]
}

# A managed group has no IAM policy of its own, so this covers every group in the project.
resource "google_project_iam_member" "release" {
  project = var.project
  role    = google_project_iam_custom_role.release.name
  member  = "serviceAccount:${module.checkpoints.service_account_email}"
}

resource "google_project_service" "scheduler" {
  service            = "cloudscheduler.googleapis.com"
  disable_on_destroy = false
}

# Ends what the machine cannot: a hung job, or an image that never starts the service.
resource "google_cloud_scheduler_job" "deadline" {
  name      = "${var.name}-deadline"
  schedule  = module.job.deadline_cron
  time_zone = "Etc/UTC"

  http_target {
    http_method = "POST"
    uri         = local.release_url

    oauth_token {
      service_account_email = module.checkpoints.service_account_email
    }
  }

  retry_config {
    retry_count = 5
  }

  depends_on = [google_project_service.scheduler]
}
