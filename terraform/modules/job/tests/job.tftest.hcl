variables {
  command      = "python train.py"
  environment  = {}
  max_attempts = 3
  max_hours    = 36.5
  launched_at  = "2100-12-31T00:05:00Z"
  keep_log     = "true"
  release      = "true"

  driver_wait_minutes = 20
}

run "deadline" {

  assert {
    condition     = output.deadline == "2101-01-01T12:35:00Z" && output.deadline_cron == "35 12 1 1 *"
    error_message = "The deadline must be max_hours after the launch."
  }
}

run "refuses_a_past_deadline" {
  command = plan

  variables {
    launched_at = "2020-01-01T00:00:00Z"
  }

  expect_failures = [output.deadline_cron]
}

run "refuses_a_deadline_that_cron_cannot_say" {
  command = plan

  variables {
    max_hours = 9000
  }

  expect_failures = [var.max_hours]
}

run "refuses_an_empty_command" {
  command = plan

  variables {
    command = " "
  }

  expect_failures = [var.command]
}

run "refuses_a_bad_variable_name" {
  command = plan

  variables {
    environment = { "A-B" = "1" }
  }

  expect_failures = [var.environment]
}

run "refuses_a_wait_that_bash_cannot_count" {
  command = plan

  variables {
    driver_wait_minutes = 0.5
  }

  expect_failures = [var.driver_wait_minutes]
}

run "refuses_no_attempts" {
  command = plan

  variables {
    max_attempts = 0
  }

  expect_failures = [var.max_attempts]
}
