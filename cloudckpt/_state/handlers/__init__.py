"""One handler for each type of value. docs/architecture.md lists the steps to add a type."""
