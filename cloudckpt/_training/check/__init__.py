"""The side of `cloudckpt check` that runs inside the job. Outside a check, none of it is called."""
