"""What users get from a scored table: result columns, explanations and summaries."""
