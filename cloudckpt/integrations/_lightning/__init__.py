"""The parts of the Lightning callback. None of them imports Lightning, so the command line can use them."""
