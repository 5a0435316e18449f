"""Files to rows. Text is never reinterpreted, and every row knows its line."""
