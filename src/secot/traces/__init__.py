"""Search trees as text: one writer, one parser, and the audit."""
