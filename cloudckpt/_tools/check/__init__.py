"""`cloudckpt check`, which tests whether a training command resumes exactly. None of this imports torch."""
