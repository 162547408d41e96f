mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = {
      email  = "trainer@example.iam.gserviceaccount.com"
      member = "serviceAccount:trainer@example.iam.gserviceaccount.com"
    }
  }

  mock_resource "google_project_iam_custom_role" {
    defaults = { name = "projects/example/roles/training_release" }
  }
}

variables {
  project         = "example"
  zone            = "us-central1-a"
  bucket          = "ckpt"
  backup_location = "europe-west4"
  image           = "projects/example/global/images/training"
  max_hours       = 48

  # terraform/tests/test_job.py runs the start-up script that these make.
  command             = "cd . && bash \"$HOME/train\"; exit $?"
  driver_wait_minutes = 1
  environment         = { NOTE = "it's $HOME `id`" }
}

run "launch" {

  assert {
    condition     = output.uri == "gs://ckpt/training" && output.backup_uri == "gs://ckpt-backup/training"
    error_message = "The job must have its own prefixes."
  }

  assert {
    condition     = google_compute_instance_group_manager.this.target_size == 1
    error_message = "The group must have one machine."
  }

  assert {
    condition     = google_compute_instance_template.this.scheduling[0].provisioning_model == "SPOT" && google_compute_instance_template.this.scheduling[0].instance_termination_action == "STOP"
    error_message = "The machine must be a Spot VM that its group can recreate."
  }

  assert {
    condition     = google_compute_instance_template.this.service_account[0].email == "trainer@example.iam.gserviceaccount.com" && google_project_iam_member.release.member == "serviceAccount:trainer@example.iam.gserviceaccount.com"
    error_message = "The machine must be a trainer that can resize its group."
  }

  assert {
    condition     = google_project_iam_custom_role.release.permissions == toset(["compute.instanceGroupManagers.update"])
    error_message = "Resizing needs one permission."
  }

  assert {
    condition     = endswith(google_cloud_scheduler_job.deadline.http_target[0].uri, "/zones/us-central1-a/instanceGroupManagers/${google_compute_instance_group_manager.this.name}/resize?size=0") && google_cloud_scheduler_job.deadline.schedule == formatdate("m h D M *", timeadd(terraform_data.launch.output, "48h"))
    error_message = "The group must be emptied at the deadline."
  }
}

run "refuses_a_deep_learning_image_on_g2" {
  command = plan

  variables {
    image = "deeplearning-platform-release/common-cu128-ubuntu-2204-nvidia-570"
  }

  expect_failures = [var.image]
}

run "takes_a_deep_learning_image_on_a2" {
  command = plan

  variables {
    image        = "deeplearning-platform-release/common-cu128-ubuntu-2204-nvidia-570"
    machine_type = "a2-highgpu-1g"
  }

  assert {
    condition     = google_compute_instance_template.this.metadata["install-nvidia-driver"] == "True"
    error_message = "The image must be told to install its driver."
  }
}

run "refuses_a_region_as_zone" {
  command = plan

  variables {
    zone = "us-central1"
  }

  expect_failures = [var.zone]
}
