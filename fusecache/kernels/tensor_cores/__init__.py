"""What the families that use tensor cores share: how operands reach them, and how results leave. It is no family."""
